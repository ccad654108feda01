// <gx-log> follows a log, and <gx-search> lists its lines that hold some words. Neither keeps much of the log in memory.
import { Refusal, ask, changed } from "./address.js";
import { h, show } from "./dom.js";
import { bytes, count, sentence } from "./format.js";
import { lastDrawn, lineParts } from "./log-lines.js";

const FOLLOW_MILLISECONDS = 1000, MOST_LINES = 6000, MOST_CHARACTERS = 1 << 20, LONGEST_LINE = 1 << 16, FAR_BEHIND = 1 << 20;
const pause = (milliseconds) => new Promise((resume) => setTimeout(resume, milliseconds));

/** Shows and follows a log. Its `spec` has `path` and `log`, which name the log, and `isLive`. It may have `at`, a line to
 * open at, and `words` to highlight. */
class LogView extends HTMLElement {
  // Each piece is one answer of the server's, with its lines. `#open` is a last line that has not ended.
  #pieces = []; #open = ""; #queue = Promise.resolve(); #isFollowing; #size = 0; #problem = "";
  #box; #text; #earlier; #later; #status;

  async connectedCallback() {
    this.#earlier = h("button", { hidden: true, onclick: () => this.#do(() => this.#readEarlier()) }, "Earlier lines");
    this.#later = h("button", { hidden: true, onclick: () => this.#do(() => this.#readLater()) }, "Later lines");
    this.#box = h(".log", { tabindex: 0, role: "region", "aria-label": "Log", onscroll: () => this.#scrolled() }, this.#earlier, (this.#text = h("")), this.#later);
    this.replaceChildren(this.#box, (this.#status = h(".log-status")));
    this.#isFollowing = !this.spec.at;
    // The log is read once more after the task's end, for what the task wrote last.
    for (let wasLive = true; this.isConnected; await pause(FOLLOW_MILLISECONDS)) {
      const { isLive } = this.spec;
      if (document.hidden && this.#pieces.length) continue;
      if (!this.#pieces.length) await this.#do(() => (this.#isFollowing ? this.#readEnd() : this.#readAt(this.spec.at)));
      else if (this.#isFollowing && (wasLive || this.#pieces.at(-1).after)) await this.#do(() => this.#readLater());
      wasLive = isLive || Boolean(this.#problem);
    }
  }

  #do(work) {
    return (this.#queue = this.#queue.then(work).then(
      () => (this.#problem = ""),
      (error) => (this.#problem = error instanceof Refusal ? `${sentence(error.message)} ${error.remedy}` : "The observer does not answer."),
    ).then(() => this.#showStatus()));
  }

  async #read(where) {
    const piece = await ask(`${this.spec.path}/log`, { ...this.spec.log, ...where });
    this.#size = piece.size;
    return piece;
  }

  #fill(piece, text) {
    const lines = text.split("\n").map(lastDrawn), open = lines.pop();
    piece.lines = [...lines, ...(open ? [open] : [])].map((line) => h("", lineParts(line, this.spec.words)));
    return open;
  }

  #append(piece) {
    const last = this.#pieces.at(-1);
    if (last && !piece.text) return Object.assign(last, { end: piece.end, after: piece.after });
    if (this.#open.length > LONGEST_LINE) this.#open = "";
    if (this.#open) last.lines.pop().remove();
    this.#open = this.#fill(piece, this.#open + piece.text);
    this.#pieces.push(piece);
    this.#text.append(...piece.lines);
  }

  /** Drops pieces from the end that is not being read. */
  #trim(take) {
    const isLarge = () => this.#text.childElementCount > MOST_LINES || this.#pieces.reduce((all, { text }) => all + text.length, 0) > MOST_CHARACTERS;
    while (this.#pieces.length > 2 && isLarge()) for (const line of take().lines) line.remove();
  }

  async #readEnd() {
    const piece = await this.#read({});
    [this.#pieces, this.#open, this.#isFollowing] = [[], "", true];
    this.#text.replaceChildren();
    this.#append(piece);
    this.#showStatus();
    this.#box.scrollTop = this.#box.scrollHeight;
  }

  async #readAt(at) {
    this.#append(await this.#read({ after: at }));
    const [line] = this.#pieces[0].lines;
    if (this.#pieces[0].before) await this.#readEarlier();
    line?.classList.add("chosen");
    if (line) this.#box.scrollTop = line.offsetTop - this.#box.clientHeight / 3;
  }

  async #readEarlier() {
    const piece = await this.#read({ before: this.#pieces[0].start }), first = this.#text.firstChild, top = first?.offsetTop;
    this.#fill(piece, piece.text);
    this.#pieces.unshift(piece);
    this.#text.prepend(...piece.lines);
    this.#showStatus();
    if (first) this.#box.scrollTop += first.offsetTop - top;
    this.#trim(() => ((this.#open = ""), (this.#pieces.at(-2).after ||= 1), this.#pieces.pop()));
  }

  async #readLater() {
    const piece = await this.#read({ after: this.#pieces.at(-1).end });
    if (this.#isFollowing && piece.after > FAR_BEHIND) return this.#readEnd();
    this.#append(piece);
    this.#trim(() => this.#pieces.shift());
    if (!this.#isFollowing) return;
    this.#box.scrollTop = this.#box.scrollHeight;
    if (piece.after && piece.text) await this.#readLater();
  }

  #scrolled() {
    const { scrollTop, scrollHeight, clientHeight } = this.#box;
    const isAtEnd = scrollHeight - scrollTop - clientHeight < 30 && (this.#isFollowing || !this.#pieces.at(-1)?.after);
    if (isAtEnd !== this.#isFollowing) (this.#isFollowing = isAtEnd), this.#showStatus();
  }

  #showStatus() {
    const { isLive } = this.spec, toEnd = h("button", { onclick: () => this.#do(() => this.#readEnd()) }, isLive ? "Follow" : "Go to the end");
    this.#earlier.hidden = !this.#pieces[0]?.before;
    this.#later.hidden = this.#isFollowing || !this.#pieces.at(-1)?.after;
    this.#text.dataset.empty = this.#problem || (isLive ? "Nothing has been written here yet." : "Nothing was written here.");
    show(this.#status, h("span.soft", this.#problem || bytes(this.#size)), this.#isFollowing ? h("span.soft", { class: isLive && "following" }, isLive ? "Following" : "The task has ended") : toEnd);
  }
}

/** Lists the lines of a log that hold some words. Its `spec` has `path`, `log` and `words`. The server searches from the
 * log's end, for a moment at a time. */
class LogSearch extends HTMLElement {
  #hits = [];

  connectedCallback() {
    this.#search();
  }

  async #search(before) {
    const { path, log, words } = this.spec, enough = this.#hits.length + 100;
    try {
      let isSearching = true;
      while (isSearching && this.isConnected) {
        const { hits, resume, left, size } = await ask(`${path}/search`, { ...log, q: words, before });
        this.#hits.push(...hits);
        isSearching = Boolean((before = resume)) && this.#hits.length < enough;
        const found = `${count(this.#hits.length, "line")}${resume ? ` in the last ${bytes(size - left)} of ${bytes(size)}` : ""}, newest first`;
        this.#show(isSearching ? `Searching… ${found}` : found, !isSearching && resume);
      }
    } catch (error) {
      this.#show(error instanceof Refusal ? sentence(error.message) : "The observer does not answer.");
    }
  }

  #show(status, resume) {
    const lines = this.#hits.map(({ at, text }) => h("a", { href: changed({ at }) }, lineParts(text, this.spec.words)));
    show(this, h(".log", h("", { "data-empty": "No line holds those words." }, lines)),
      h(".log-status", h("span.soft", { role: "status" }, status), resume && h("button", { onclick: () => this.#search(resume) }, "Find more")));
  }
}

customElements.define("gx-log", LogView);
customElements.define("gx-search", LogSearch);
