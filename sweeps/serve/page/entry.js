// Giving the page a sample of one's own: a file that is chosen, dropped or pasted, a text, or a form of features.

import {byId, element} from "./dom.js";
import {ask} from "./server.js";

const form = byId("entry");

// `open` is given a function that fetches the sample's case.
export function buildEntry(setup, open) {
  const builders = {images: imageEntry, text: textEntry, features: featureEntry};
  form.replaceChildren(...builders[setup.reads](setup, open), element("p", {}, "Nothing that you give here is saved."));
}

function onSubmit(open, body) {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    open(() => ask("sample", body()));
  });
  return element("button", {class: "primary"}, "Predict");
}

function imageEntry(setup, open) {
  const give = (file) => file && open(() => {
    if (file.size > setup.megabytes * 2 ** 20) throw new Error(`${file.name} is over the limit of ${setup.megabytes} MB.`);
    return ask(`image?name=${encodeURIComponent(file.name)}`, file);
  });
  const change = (event) => {
    give(event.target.files[0]);
    event.target.value = ""; // So that the same file can be chosen again.
  };
  document.addEventListener("drop", (event) => give(event.dataTransfer.files[0]));
  document.addEventListener("paste", (event) => give(event.clipboardData.files[0]));
  return [
    element("h2", {}, "Drop or paste an image anywhere"),
    element("label", {}, "Or choose a file", element("input", {type: "file", change})),
  ];
}

function textEntry(setup, open) {
  const box = element("textarea", {rows: 6, maxlength: 20000, required: ""});
  return [element("label", {}, "A text", box), onSubmit(open, () => ({text: box.value}))];
}

function featureEntry(setup, open) {
  const inputs = setup.fields.map(({choices}) => {
    if (!choices.length) return element("input", {inputmode: "decimal", autocomplete: "off"});
    return element("select", {}, ...["", ...choices].map((choice) => element("option", {}, choice)));
  });
  // A row that is copied from a spreadsheet fills the fields from this one on.
  const paste = (event) => {
    const cells = event.clipboardData.getData("text").replace(/[\r\n]+$/, "").split(/\t|;|, /);
    if (cells.length < 2) return;
    event.preventDefault();
    const following = inputs.slice(inputs.indexOf(event.target));
    cells.slice(0, following.length).forEach((cell, place) => (following[place].value = cell.trim()));
  };
  const labels = setup.fields.map(({label}, place) => element("label", {}, label, inputs[place]));
  const cells = () => Object.fromEntries(setup.fields.map(({column}, place) => [column, inputs[place].value]));
  return [
    element("h2", {}, "Fill in a row, or paste one from a spreadsheet"),
    element("div", {class: "fields", paste}, ...labels),
    onSubmit(open, () => ({cells: cells()})),
  ];
}
