// Making elements. Text is only ever added as text, so a user's names can't become markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, attributes = {}, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") made.addEventListener(name, value);
    else made.setAttribute(name, value);
  }
  made.append(...children.filter(Boolean));
  return made;
}

export const keyHint = (key) => key && element("kbd", {"aria-hidden": "true"}, key.toUpperCase());

// A button that gives one answer. The second click of a double click does nothing.
export function answerButton(value, onAnswer, ...content) {
  const click = (event) => event.detail < 2 && onAnswer(value);
  return element("button", {type: "button", "data-value": value, click}, ...content);
}

// Mark the button of the saved answer as pressed, and that of an answer on its way as waiting.
export function markAnswer(container, {saved, waiting}) {
  for (const button of container.querySelectorAll("button[data-value]")) {
    button.setAttribute("aria-pressed", button.dataset.value === saved && waiting === undefined);
    button.classList.toggle("waiting", button.dataset.value === waiting);
  }
}

export function ownLabels(pairs = []) {
  const source = (rater) => (rater === "(table)" ? "The table says" : `In the table, ${rater} says`);
  return pairs.map(([rater, value]) => `${source(rater)} ${value}.`).join(" ");
}

export function matches(text, search) {
  const plain = (words) => words.toLowerCase().replaceAll("_", " ");
  return plain(search).split(/\s+/).every((word) => plain(text).includes(word));
}

// Buttons that have just changed under the hand take no answer until there has been time to read them.
export class ReadingPause {
  static MILLISECONDS = 350;
  #timer;

  constructor(container) {
    this.container = container;
  }

  start() {
    clearTimeout(this.#timer);
    this.container.setAttribute("aria-disabled", "true");
    this.#timer = setTimeout(() => this.container.removeAttribute("aria-disabled"), ReadingPause.MILLISECONDS);
  }

  get isOver() {
    return !this.container.hasAttribute("aria-disabled");
  }
}
