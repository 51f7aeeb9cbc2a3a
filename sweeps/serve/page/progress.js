// How far the team is, and a person's answers so far.

import {byId, element} from "./dom.js";

const count = (number) => number.toLocaleString("en");
const share = (same, pairs) => `${Math.round((100 * same) / pairs)}% of ${count(pairs)}`;

function agreement({class_pairs, same_classes, concept_pairs, same_concepts}) {
  const parts = [];
  if (class_pairs) parts.push(`${share(same_classes, class_pairs)} classes`);
  if (concept_pairs) parts.push(`${share(same_concepts, concept_pairs)} concept answers`);
  return parts.length ? `Two people agree on ${parts.join(" and ")}.` : "";
}

export function showProgress(progress, labelsFile) {
  const done = `${count(progress.labelled)} of ${count(progress.samples)} labelled, ${count(progress.mine)} by you.`;
  const scoring = progress.scored < progress.samples ? `The model has scored ${count(progress.scored)}.` : "";
  byId("progress").replaceChildren(done, element("span", {}, ` ${agreement(progress)} ${scoring}`));
  byId("agreement").textContent = agreement(progress) || "No sample has two people's answers yet.";

  const elsewhere = progress.samples - progress.labelled - progress.skipped;
  byId("summary").textContent = [
    done,
    progress.skipped ? `You passed over ${count(progress.skipped)}, to which Unlabelled takes you.` : "",
    elsewhere > 0 ? `Others have ${count(elsewhere)} open.` : "",
    agreement(progress),
    `The labels are in ${labelsFile}.`,
  ].join(" ");
}

export function showHistory(rows, open) {
  const dialog = byId("history");
  const row = ({key, name, label, concepts}) => {
    const click = () => {
      dialog.close();
      open(key);
    };
    const link = element("button", {class: "quiet", click}, name);
    return element("tr", {}, ...[link, label || "not given", `${concepts}`].map((cell) => element("td", {}, cell)));
  };
  dialog.querySelector("tbody").replaceChildren(...rows.map(row));
  dialog.showModal();
}
