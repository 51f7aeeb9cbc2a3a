// The model's guess, and the person's choice of the class.

import {ReadingPause, answerButton, byId, element, keyHint, markAnswer, matches, ownLabels} from "./dom.js";

const MOST_LISTED = 300;
const search = byId("class-search");
const likeliest = byId("likeliest");

export class ClassPanel {
  #added = [];
  #likeliestNames = [];
  #answer = {};
  #pause = new ReadingPause(likeliest);

  constructor(setup, onAnswer) {
    this.setup = setup;
    this.isNumber = setup.target.kind === "continuous";
    this.takesClass = Boolean(setup.pile) || setup.is_blind;
    this.onAnswer = (value) => onAnswer(setup.target.column, value);
    byId("my-class").hidden = !this.takesClass;
    search.placeholder = this.isNumber ? `${setup.target.text} (/), then Enter` : "Search or add a class (/)";
    search.setAttribute("aria-label", this.isNumber ? setup.target.text : "Search or add a class");
    search.addEventListener("input", () => this.#list());
    search.addEventListener("change", () => this.isNumber && this.onAnswer(search.value.trim() || null));
    byId("class-form").addEventListener("submit", (event) => {
      event.preventDefault();
      const first = byId("class-list").querySelector("button[data-value]");
      if (this.isNumber) search.blur();
      else if (search.value.trim() && first) this.#choose(first.dataset.value);
      else byId("class-list").querySelector("button")?.focus(); // Adding a class takes a second Enter.
    });
  }

  // Nothing of the previous sample may stay, or choosing its class again would seem to be done already.
  reset() {
    search.value = "";
    this.#likeliestNames = null;
    this.#list();
  }

  setAddedClasses(names) {
    if (names.length === this.#added.length) return;
    this.#added = names;
    this.#list();
  }

  chooseLikeliest(place) {
    const name = this.#likeliestNames[place];
    if (name !== undefined && this.takesClass && this.#pause.isOver) this.onAnswer(name);
  }

  show(state, answer) {
    this.#answer = answer;
    byId("guess").replaceChildren(...this.#guess(state).filter(Boolean));
    this.#showLikeliest(state.guess?.likeliest ?? []);
    const mine = answer.waiting === undefined ? answer.saved : answer.waiting;
    const what = this.isNumber ? "Your number" : "Your class";
    const clear = element("button", {class: "quiet", click: () => this.onAnswer(null)}, "Clear");
    const own = ownLabels(state.own[this.setup.target.column]);
    byId("chosen").replaceChildren(
      element("span", {}, `${what}: `, element("strong", {}, mine || "not given")),
      answer.waiting === undefined ? "" : element("em", {}, "not saved yet"),
      mine ? clear : "",
      own && element("span", {class: "own"}, own),
    );
    markAnswer(byId("classes"), answer);
  }

  #guess({guess, is_unfamiliar}) {
    if (is_unfamiliar) {
      const why = "This is unlike the model's training data, so it has no guess and no questions.";
      return [element("h2", {class: "unfamiliar"}, "Unfamiliar"), element("p", {}, why)];
    }
    if (!guess) return [element("h2", {}, "What is it?"), element("p", {}, "The model's guess shows once you have answered.")];
    const heading = element("h2", {}, element("span", {}, "The model's guess: "), guess.label);
    return [heading, guess.note && element("p", {}, guess.note)];
  }

  #showLikeliest(classes) {
    const names = classes.map(([name]) => name);
    if (JSON.stringify(names) !== JSON.stringify(this.#likeliestNames)) {
      this.#likeliestNames = names;
      this.#pause.start();
      const row = (name, place) => {
        const content = [element("span", {title: name}, name), element("b")];
        if (!this.takesClass) return element("div", {}, ...content);
        return answerButton(name, () => this.chooseLikeliest(place), keyHint(`${place + 1}`), ...content);
      };
      likeliest.replaceChildren(...names.map(row));
    }
    classes.forEach(([, chance], place) => {
      const row = likeliest.children[place];
      row.style.setProperty("--chance", `${100 * chance}%`);
      row.querySelector("b").textContent = chance < 0.9995 ? `${(100 * chance).toFixed(1)}%` : ">99.9%";
    });
  }

  #list() {
    if (this.isNumber) return;
    const typed = search.value.trim();
    const isTyped = (name) => name.toLowerCase() === typed.toLowerCase();
    const found = [...this.setup.target.choices, ...this.#added].filter((name) => matches(name, typed));
    found.sort((a, b) => isTyped(b) - isTyped(a));
    const buttons = found.slice(0, MOST_LISTED).map((name) => answerButton(name, (value) => this.#choose(value), name));
    if (typed && !found.some(isTyped)) {
      buttons.push(element("button", {class: "add", click: () => this.#choose(typed)}, `Add the class “${typed}”`));
    }
    byId("class-list").replaceChildren(...buttons);
    byId("class-list").classList.toggle("searching", Boolean(typed) || this.setup.is_blind);
    markAnswer(byId("class-list"), this.#answer);
  }

  #choose(name) {
    this.onAnswer(name);
    if (!search.value) return;
    search.value = "";
    this.#list();
    byId("viewer").focus();
  }
}
