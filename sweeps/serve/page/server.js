// Talking to the server, and keeping each answer until the server says that it has saved it.

const TIMEOUT_MILLISECONDS = 30_000;
const RETRY_MILLISECONDS = 1000;

// The server has understood the request and won't take it, so sending it again is no use.
export class Refusal extends Error {}

export async function ask(route, body) {
  const options = body === undefined ? {} : {method: "POST", body: JSON.stringify(body)};
  const signal = body?.images ? null : AbortSignal.timeout(TIMEOUT_MILLISECONDS);
  const response = await fetch(`api/${route}`, {...options, signal}).catch(() => null);
  const reply = await response?.json().catch(() => null);
  if (response?.ok && reply) return reply;
  if (response?.status === 400) throw new Refusal(reply?.error);
  throw new Error(reply?.error ?? "The server can't be reached.");
}

// The answers that aren't saved yet, oldest first. For a pile they are also kept in the browser, through a reload.
export class Outbox {
  answers = [];
  trouble = "";
  #sending = null;

  constructor(pileId, {onSaved, onRefused, onChange}) {
    Object.assign(this, {onSaved, onRefused, onChange});
    this.prefix = pileId && `unsaved ${pileId} `;
    const names = Object.keys(localStorage).filter((name) => this.prefix && name.startsWith(this.prefix));
    this.answers = names.sort().map((name) => JSON.parse(localStorage[name]));
  }

  add(answer) {
    const earlier = Number(this.answers.at(-1)?.token.split("-")[0] ?? 0);
    const token = `${Math.max(Date.now(), earlier + 1)}-${crypto.randomUUID()}`;
    this.answers.push({...answer, token});
    if (this.prefix) localStorage[this.prefix + token] = JSON.stringify(this.answers.at(-1));
    this.onChange();
    this.flush();
  }

  // The newest value on its way for this question: null if it takes an answer back, and undefined if there is none.
  waiting(sample, column) {
    return this.answers.findLast((answer) => answer.sample === sample && answer.column === column)?.value;
  }

  // Resolves once every answer is saved or refused.
  flush() {
    this.#sending ??= this.#sendAll().finally(() => (this.#sending = null));
    return this.#sending;
  }

  async #sendAll() {
    while (this.answers.length) {
      try {
        const reply = await ask("answer", this.answers[0]);
        this.#dropFirst();
        this.onSaved(reply);
      } catch (error) {
        if (error instanceof Refusal) {
          this.#dropFirst();
          this.onRefused(error.message);
        } else {
          this.trouble = error.message;
          this.onChange();
          await new Promise((resume) => setTimeout(resume, RETRY_MILLISECONDS));
        }
      }
      this.onChange();
    }
  }

  #dropFirst() {
    localStorage.removeItem(this.prefix + this.answers.shift().token);
    this.trouble = "";
  }
}
