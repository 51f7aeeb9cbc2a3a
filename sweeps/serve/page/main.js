// The page's state: whose it is, which sample is shown, and what a click or a key does.

import {ClassPanel} from "./classes.js";
import {ConceptPanel} from "./concepts.js";
import {ReadingPause, byId, element} from "./dom.js";
import {buildEntry} from "./entry.js";
import {showHistory, showProgress} from "./progress.js";
import {loadSample, showMap, showSample, toggleZoom} from "./sample.js";
import {Outbox, ask} from "./server.js";

const setup = await ask("setup");
const classes = new ClassPanel(setup, answer);
const concepts = new ConceptPanel(setup, answer, map);
const outbox = new Outbox(setup.pile?.id, {onSaved: receive, onRefused: refuse, onChange: draw});
const newSamplePause = new ReadingPause(byId("case"));
const undoSteps = [];
let rater = "";
let state = null; // Of the sample on screen: the saved answers, and what the model makes of them.
let isChanging = false;
let wasRefused = false;

function tell(message) {
  byId("message").textContent = message;
}

function showOnly(screen) {
  for (const id of ["welcome", "entry", "end", "case"]) byId(id).hidden = id !== screen;
  byId("steps").hidden = byId("rater").hidden = !setup.pile || screen === "welcome";
  byId("undo").hidden = screen === "welcome" || screen === "entry";
  byId("another").hidden = Boolean(setup.pile) || screen === "entry";
}

function answerTo(column) {
  return {saved: state.answers[column], waiting: outbox.waiting(state.key, column)};
}

function draw() {
  const unsaved = outbox.answers.length;
  let status = setup.pile && rater ? "All saved" : "";
  if (outbox.trouble) status = `${unsaved} not saved. ${outbox.trouble} Trying again.`;
  else if (unsaved) status = setup.pile ? "Saving…" : "";
  else if (wasRefused) status = "The last answer wasn't taken";
  byId("saving").textContent = status;
  byId("saving").className = outbox.trouble || wasRefused ? "trouble" : "";
  byId("undo").disabled = !undoSteps.length;
  if (!state) return;
  classes.show(state, answerTo(setup.target.column));
  concepts.show(state, answerTo);
}

function receive(reply) {
  if (reply.rater && reply.rater !== rater) return; // An answer that someone else left in this browser.
  if (reply.state?.key === state?.key) state = reply.state;
  if (!reply.progress) return;
  showProgress(reply.progress, setup.pile.labels);
  classes.setAddedClasses(reply.added_classes);
  if (reply.problem) tell(reply.problem);
}

function refuse(message) {
  wasRefused = true;
  tell(message);
}

// An answer goes to the sample on screen. While that is being replaced, and for a moment after, there is none.
function answer(column, value) {
  if (isChanging || !newSamplePause.isOver || !state) return;
  const {saved, waiting} = answerTo(column);
  const before = waiting === undefined ? (saved ?? null) : waiting;
  if (value === before) return;
  undoSteps.push({sample: state.key, column, value: before});
  send(column, value);
}

function send(column, value) {
  tell("");
  wasRefused = false;
  outbox.add({sample: state.key, rater, column, value});
}

async function map({column, text}) {
  const sample = state.key;
  showMap(`${text} Looking…`);
  try {
    const {pictures} = await ask("map", {sample, rater, column});
    const where = pictures.length ? "The model uses the bright region, which needn't be the part itself." : "It has no clear place.";
    if (sample === state?.key) showMap(`${text} ${where}`, pictures);
  } catch (error) {
    showMap(error.message);
  }
}

async function undo() {
  const step = undoSteps.at(-1);
  if (!step || isChanging) return;
  if (step.sample !== state?.key) await move(step.sample);
  if (step.sample !== state?.key) return;
  undoSteps.pop();
  send(step.column, step.value);
}

// Show the case that `fetchCase` gives. It waits for every answer to be saved, and stays if one is refused.
async function open(fetchCase) {
  if (isChanging) return;
  if (byId("case").contains(document.activeElement)) document.activeElement.blur(); // A typed number is an answer.
  isChanging = byId("case").inert = true;
  wasRefused = false;
  try {
    await outbox.flush();
    if (wasRefused && state) return;
    const reply = await fetchCase();
    const content = reply.case && (await loadSample(reply.case));
    if (!wasRefused) tell("");
    if (!setup.pile) undoSteps.length = 0;
    rater = reply.rater ?? "";
    state = reply.state;
    showOnly(reply.case ? "case" : "end");
    if (reply.case) {
      showSample(reply.case, content);
      classes.reset();
      concepts.reset(reply.case.order);
      newSamplePause.start();
    }
    receive(reply);
    draw();
  } catch (error) {
    tell(error.message);
  } finally {
    isChanging = byId("case").inert = false;
  }
}

function move(to) {
  return open(() => ask("move", {rater, start: state?.key, to}));
}

async function startAs(name) {
  await open(() => ask("move", {rater: name, to: "resume"}));
  if (!rater) return askForName();
  sessionStorage.rater = localStorage.rater = byId("rater").textContent = rater;
  byId("rater").setAttribute("aria-label", `${rater}: change the name`);
}

function askForName() {
  rater = "";
  state = null;
  undoSteps.length = 0;
  showOnly("welcome");
  byId("name").value ||= localStorage.rater ?? "";
  byId("name").select();
  byId("name").focus();
}

const KEYS = {
  "u": undo,
  "escape": () => showMap(),
  "z": () => toggleZoom(),
  "/": () => byId("class-search").focus(),
  "k": () => byId("concept-search").focus(),
  "arrowdown": () => concepts.step(1),
  "arrowup": () => concepts.step(-1),
  ...(setup.pile && {arrowright: () => move("next"), arrowleft: () => move("back"), l: () => move("unlabelled")}),
};

function pressKey(event) {
  const key = event.key.toLowerCase();
  const isTyping = event.target.matches("input, textarea, select");
  if (key === "escape" && isTyping) event.target.blur();
  if (isTyping || event.ctrlKey || event.metaKey || event.altKey || byId("history").open) return;
  if (byId("case").hidden && (byId("end").hidden || !["u", "l", "arrowleft", "arrowright"].includes(key))) return;
  const viewer = byId("viewer");
  const canScroll = viewer.scrollHeight > viewer.clientHeight + 1;
  if (key.startsWith("arrow") && event.target === viewer && canScroll) return;
  if (key in KEYS) event.preventDefault();
  if (event.repeat && !["arrowup", "arrowdown"].includes(key)) return;
  if (key in KEYS) KEYS[key]();
  else if (/^[1-9]$/.test(key)) classes.chooseLikeliest(key - 1);
  else concepts.press(key);
}

document.addEventListener("keydown", pressKey);
// Without these, a dropped file would replace the page.
document.addEventListener("dragover", (event) => event.preventDefault());
document.addEventListener("drop", (event) => event.preventDefault());
window.addEventListener("beforeunload", (event) => setup.pile && outbox.answers.length && event.preventDefault());
for (const to of ["back", "next", "unlabelled"]) {
  byId(to).addEventListener("click", (event) => event.detail < 2 && move(to));
}
byId("undo").addEventListener("click", undo);
byId("another").addEventListener("click", () => showOnly("entry"));
byId("rater").addEventListener("click", askForName);
byId("mine").addEventListener("click", async () => {
  await outbox.flush();
  await ask(`mine?rater=${encodeURIComponent(rater)}`).then((rows) => showHistory(rows, move), (e) => tell(e.message));
});
byId("welcome").addEventListener("submit", (event) => {
  event.preventDefault();
  startAs(byId("name").value);
});
byId("warnings").replaceChildren(...setup.warnings.map((warning) => element("p", {}, `Warning: ${warning}`)));

if (!setup.pile) {
  buildEntry(setup, open);
  showOnly("entry");
} else if (sessionStorage.rater) {
  startAs(sessionStorage.rater);
} else {
  askForName();
}
