// The question at hand, which the keys answer, and the list of all concepts below it.

import {ReadingPause, answerButton, byId, element, keyHint, markAnswer, matches, ownLabels} from "./dom.js";

const CANT_TELL = "";
const BINARY_KEYS = {"yes": "y", "no": "n", "probably yes": "p", "probably no": "o"};
const CATEGORY_KEYS = "asdfghj";
const card = byId("question");
const search = byId("concept-search");

export class ConceptPanel {
  #rows = new Map();
  #order = [];
  #shown; // The column in the card.
  #picked = null; // One that the person has chosen in place of the model's question.
  #pause = new ReadingPause(card);

  constructor(setup, onAnswer, onMap) {
    Object.assign(this, {setup, onAnswer, onMap});
    this.concepts = new Map(setup.concepts.map((concept) => [concept.column, concept]));
    for (const concept of setup.concepts) {
      this.#rows.set(concept.column, this.#row(concept, (value) => onAnswer(concept.column, value), false));
    }
    search.addEventListener("input", () => this.#filter());
    search.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" && event.key !== "ArrowDown") return;
      this.#pick(this.#listed()[0]);
      byId("viewer").focus();
    });
  }

  reset(order) {
    this.#order = order;
    this.#picked = null;
    this.#shown = undefined;
    byId("concept-list").replaceChildren(...order.map((column) => this.#rows.get(column)));
    byId("concept-list").scrollTo(0, 0);
    this.#filter();
  }

  // `answerTo` gives a column's saved answer, and any that is on its way.
  show(state, answerTo) {
    this.state = state;
    this.answerTo = answerTo;
    for (const [column, row] of this.#rows) this.#update(row, column);
    const column = this.#picked ?? state.question;
    if (column !== this.#shown) {
      this.#shown = column;
      this.#pause.start();
      const hadFocus = card.contains(document.activeElement);
      card.replaceChildren(column ? this.#row(this.concepts.get(column), (value) => this.#answer(value), true) : "");
      if (hadFocus) byId("viewer").focus();
    }
    if (column) this.#update(card.firstChild, column);
    else card.replaceChildren(...this.#withoutQuestion());
  }

  // Answer the question with the choice that has this key.
  press(key) {
    const button = card.querySelector(`button[aria-keyshortcuts="${CSS.escape(key)}"]`);
    if (button) this.#answer(button.dataset.value);
    else if (key === "w") card.querySelector(".where:not([hidden])")?.click();
  }

  // Put the concept below or above the present one in the card.
  step(direction) {
    const listed = this.#listed();
    this.#pick(listed[this.#picked ? listed.indexOf(this.#picked) + direction : 0]);
    this.#rows.get(this.#picked)?.scrollIntoView({block: "nearest"});
  }

  #listed() {
    return this.#order.filter((column) => !this.#rows.get(column).hidden);
  }

  #pick(column) {
    this.#picked = column ?? null;
    this.show(this.state, this.answerTo);
  }

  #answer(value) {
    if (!this.#pause.isOver) return;
    this.onAnswer(this.#shown, value);
    if (this.#picked) this.step(1);
  }

  #filter() {
    for (const [column, row] of this.#rows) row.hidden = !matches(this.concepts.get(column).text, search.value);
  }

  #withoutQuestion() {
    const {guess, is_unfamiliar} = this.state;
    let heading = "No question is left that would help.";
    if (is_unfamiliar) heading = "No questions on an unfamiliar sample.";
    else if (guess?.is_sure) heading = "The model is sure enough to stop.";
    return [element("h2", {}, heading), is_unfamiliar ? "" : element("p", {class: "reading"}, this.setup.trust)];
  }

  #row(concept, onAnswer, isCard) {
    const choice = (value, text, key) => {
      const button = answerButton(value, onAnswer, text, isCard && keyHint(key));
      if (isCard && key) button.setAttribute("aria-keyshortcuts", key);
      return button;
    };
    const keyOf = (value, place) => (concept.kind === "binary" ? BINARY_KEYS[value] : CATEGORY_KEYS[place]);
    const change = (event) => onAnswer(event.target.value.trim() || null);
    const number = element("input", {inputmode: "decimal", autocomplete: "off", "aria-label": concept.text, change});
    const choices = element(
      "div", {class: "choices"},
      concept.kind === "continuous" && number,
      ...concept.choices.map((value, place) => choice(value, value, keyOf(value, place))),
      choice(CANT_TELL, "can't tell", "c"),
    );
    const clear = element("button", {class: "quiet clear", click: () => onAnswer(null)}, "Clear");
    const where = element("button", {class: "quiet where", click: () => this.onMap(concept)}, "Where?", isCard && keyHint("w"));
    return element(
      "div", {class: "concept", role: "group", "aria-label": concept.text},
      element("div", {class: "bar"}, element(isCard ? "h2" : "h3", {}, concept.text), clear, where),
      concept.note && element("p", {}, concept.note),
      choices,
      element("p", {class: "reading"}, element("span", {class: "own"}), element("span")),
    );
  }

  #update(row, column) {
    const answer = this.answerTo(column);
    const [own, reading] = row.querySelector(".reading").children;
    const choices = this.concepts.get(column).choices;
    const isOdd = choices.length && answer.saved && !choices.includes(answer.saved); // Such as a cell mended by hand.
    own.textContent = ownLabels(this.state.own[column]);
    reading.textContent = isOdd ? `You said ${answer.saved}.` : (this.state.readings[column] ?? "");
    row.classList.toggle("picked", column === this.#picked && row.parentNode !== card);
    row.querySelector(".clear").hidden = answer.saved === undefined;
    row.querySelector(".where").hidden = !this.setup.has_maps || !(column in this.state.readings);
    markAnswer(row, answer);
    const number = row.querySelector("input");
    if (number && number !== document.activeElement) number.value = answer.waiting ?? answer.saved ?? "";
    number?.classList.toggle("waiting", answer.waiting !== undefined);
  }
}
