// <gx-search> lists the lines of a log that hold some words.
import { Refusal, ask, changed } from "./address.js";
import { h, show } from "./dom.js";
import { bytes, count, sentence } from "./format.js";
import { Terminal, partsOf } from "./terminal.js";

const HITS_AT_A_TIME = 100;

/** Its `spec` has `path`, `log` and `words`. The server searches from the log's end, for a moment at a time. */
class LogSearch extends HTMLElement {
  #hits = [];

  connectedCallback() {
    this.#search();
  }

  async #search(before) {
    const { path, log, words } = this.spec, enough = this.#hits.length + HITS_AT_A_TIME;
    try {
      let isSearching = true;
      while (isSearching && this.isConnected) {
        const { hits, resume, left, size, is_cut } = await ask(`${path}/search`, { ...log, q: words, before });
        this.#hits.push(...hits);
        before = resume;
        isSearching = Boolean(resume) && this.#hits.length < enough;
        const scope = resume ? ` in the last ${bytes(size - left)} of ${bytes(size)}` : is_cut ? " in the files that have not been rotated out of reach" : "";
        const found = `${count(this.#hits.length, "line")}${scope}, newest first`;
        this.#show(isSearching ? `Searching… ${found}` : found, isSearching ? "Searching…" : "No line holds those words.", !isSearching && resume);
      }
    } catch (error) {
      const problem = error instanceof Refusal ? sentence(error.message) : "The observer does not answer.";
      this.#show(problem, problem);
    }
  }

  #show(status, whenEmpty, resume) {
    const line = ({ at, text }) => h("a", { href: changed({ at }) }, new Terminal().write(text).rows.map((row) => partsOf(row, this.spec.words)));
    show(this, h(".log", h("", { "data-empty": whenEmpty }, this.#hits.map(line))),
      h(".log-status", h("span.soft", { role: "status" }, status), resume && h("button", { onclick: () => this.#search(resume) }, "Find more")));
  }
}

customElements.define("gx-search", LogSearch);
