// <gx-log> shows and follows a log, without keeping much of it in memory.
import { Refusal, ask } from "./address.js";
import { h, keepingFocus, show } from "./dom.js";
import { bytes, sentence } from "./format.js";
import { Terminal, partsOf } from "./terminal.js";

const FOLLOW_MILLISECONDS = 1000, MOST_ROWS = 6000, MOST_CHARACTERS = 1 << 20;
// Megabytes of progress bars may come to a single row, so reading goes on until there are enough rows, within a limit.
const ENOUGH_ROWS = 100, LONG_READ = 1 << 20, MOST_READS = 32;
const ROTATED_AWAY = "Lines are missing here: the log was rotated, and its oldest files are gone";
const NOT_OPENED = "The log has older files, which only the command gpuexec logs shows";
const pause = (milliseconds) => new Promise((resume) => setTimeout(resume, milliseconds));

/** Its `spec` has `path` and `log`, which name the log. It may have `at`, a line to open at, and `words` to highlight. */
class LogView extends HTMLElement {
  #terminal; #queue = Promise.resolve(); #isFollowing; #problem = "";
  // Each mark ties a place on the terminal to a cursor in the log. Rows are dropped only at a mark, so that they can be read again.
  #marks = [];
  // `#end` is the cursor after the last text that is shown, and `#unread` counts the bytes that follow it.
  #end; #unread = 0; #size = 0; #isComplete = false;
  #box; #text; #earlier; #later; #status;

  async connectedCallback() {
    this.#earlier = h("button", { hidden: true, onclick: () => this.#do(() => this.#readEarlier()) }, "Earlier lines");
    this.#later = h("button", { hidden: true, onclick: () => this.#do(() => this.#readLater()) }, "Later lines");
    this.#box = h(".log", { tabindex: 0, role: "region", "aria-label": "Log", onscroll: () => this.#scrolled() }, this.#earlier, (this.#text = h("")), this.#later);
    this.replaceChildren(this.#box, (this.#status = h(".log-status")));
    this.#isFollowing = !this.spec.at;
    for (; this.isConnected; await pause(FOLLOW_MILLISECONDS)) {
      if (!this.#terminal) await this.#do(() => (this.spec.at ? this.#readAt(this.spec.at) : this.#readEnd()));
      else if (this.#isFollowing && !this.#hasAll && !document.hidden) await this.#do(() => this.#follow());
    }
  }

  /** Whether the log's last line is shown. Only a read that began after the task's end can say so. */
  get #hasAll() {
    return this.#isComplete && !this.#unread;
  }

  #do(work) {
    return (this.#queue = this.#queue.then(work).then(
      () => (this.#problem = ""),
      (error) => (this.#problem = error instanceof Refusal ? `${sentence(error.message)} ${error.remedy}` : (console.warn(error), "The observer does not answer.")),
    ).then(() => this.#showStatus()));
  }

  async #read(where) {
    const piece = await ask(`${this.spec.path}/log`, { ...this.spec.log, ...where });
    this.#size = piece.size;
    return piece;
  }

  #begin(piece) {
    [this.#terminal, this.#marks] = [new Terminal(!piece.before), []];
    this.#append({ ...piece, has_gap: false });
    if (piece.has_gap || (piece.has_older && !piece.before)) this.#terminal.noteAbove(piece.has_gap ? ROTATED_AWAY : NOT_OPENED);
  }

  #append(piece) {
    const terminal = this.#terminal;
    if (piece.has_gap) terminal.noteBelow(ROTATED_AWAY);
    const last = terminal.rows.lastIndexOf(this.#marks.at(-1)?.place.row);
    if (terminal.rows.lastIndexOf(terminal.place.row) > last) this.#marks.push({ cursor: piece.start, hasEarlier: piece.before > 0, place: terminal.place });
    terminal.write(piece.text);
    // A task's own erasing may have taken the row of a mark away.
    const rows = new Set(terminal.rows);
    this.#marks = this.#marks.filter(({ place }, index) => !index || rows.has(place.row));
    [this.#end, this.#unread, this.#isComplete] = [piece.end, piece.after, piece.is_complete];
  }

  #prepend(piece) {
    const terminal = this.#terminal;
    if (piece.has_gap) {
      this.#marks[0].hasEarlier = false;
      return terminal.noteAbove(ROTATED_AWAY);
    }
    terminal.prepend(new Terminal(!piece.before).write(piece.text));
    if (terminal.origin.row === this.#marks[0].place.row) this.#marks.shift();
    this.#marks.unshift({ cursor: piece.start, hasEarlier: piece.before > 0, place: terminal.origin });
    if (piece.has_older && !piece.before) terminal.noteAbove(NOT_OPENED);
  }

  get #isTooLarge() {
    const { rows } = this.#terminal;
    return this.#marks.length > 2 && (rows.length > MOST_ROWS || rows.reduce((all, { text }) => all + text.length, 0) > MOST_CHARACTERS);
  }

  /** Brings the elements up to date with the rows. Those on the screen stay where they are, unless the end is being followed. */
  #draw() {
    const { rows } = this.#terminal, shown = rows.slice(0, rows.findLastIndex(({ text, note }) => text || note) + 1);
    const anchor = shown.find(({ element }) => element?.isConnected)?.element, top = anchor?.offsetTop, { scrollTop } = this.#box;
    for (const row of shown.filter(({ isChanged }) => isChanged)) {
      (row.element ??= h(row.note ? ".gap" : "")).replaceChildren(...[row.note ?? partsOf(row, this.spec.words)].flat(Infinity));
      row.isChanged = false;
    }
    const wanted = new Set(shown.map(({ element }) => element));
    for (const element of [...this.#text.children]) if (!wanted.has(element)) element.remove();
    let next = this.#text.firstChild;
    for (const element of wanted) element === next ? (next = next.nextSibling) : this.#text.insertBefore(element, next);
    this.#showStatus();
    if (this.#isFollowing) this.#box.scrollTop = this.#box.scrollHeight;
    else if (anchor) this.#box.scrollTop = scrollTop + anchor.offsetTop - top;
  }

  /** Calls `readMore` with the length to ask for, until the terminal has gained enough rows or `readMore` returns false. */
  async #untilEnough(readMore, rowsBefore = this.#terminal.rows.length) {
    for (let reads = 0; reads < MOST_READS && this.#terminal.rows.length - rowsBefore < ENOUGH_ROWS; reads++) {
      if (!this.isConnected || !(await readMore(reads ? LONG_READ : null))) return;
      this.#draw();
    }
  }

  async #readEarlier(rowsBefore) {
    await this.#untilEnough(async (length) => {
      if (!this.#marks[0].hasEarlier) return false;
      this.#prepend(await this.#read({ before: this.#marks[0].cursor, length }));
      return true;
    }, rowsBefore);
    while (!this.#isFollowing && this.#isTooLarge) {
      const { cursor, place } = this.#marks.pop();
      this.#terminal.rewind(place);
      [this.#end, this.#unread] = [cursor, Infinity];
    }
    this.#draw();
  }

  async #readOn(length) {
    this.#append(await this.#read({ after: this.#end, length }));
    while (this.#isTooLarge) {
      this.#marks.shift();
      this.#terminal.dropBefore(this.#marks[0].place);
    }
    this.#draw();
  }

  async #readLater() {
    await this.#untilEnough(async (length) => {
      const { row } = this.#terminal.place;
      await this.#readOn(length);
      return this.#unread > 0 && this.#terminal.rows.length - this.#terminal.rows.lastIndexOf(row) < ENOUGH_ROWS;
    });
  }

  async #follow() {
    await this.#readOn();
    if (this.#unread > LONG_READ) await this.#readEnd();
    else if (this.#unread) await this.#readOn(LONG_READ);
  }

  async #readEnd() {
    this.#begin(await this.#read({}));
    this.#isFollowing = true;
    this.#draw();
    await this.#readEarlier(0);
  }

  async #readAt(at) {
    const piece = await this.#read({ after: at });
    this.#begin(piece);
    const row = piece.has_gap ? this.#terminal.rows[0] : this.#terminal.origin.row;
    await this.#readEarlier();
    row.element?.classList.add("chosen");
    if (row.element) this.#box.scrollTop = row.element.offsetTop - this.#box.clientHeight / 3;
  }

  #scrolled() {
    const { scrollTop, scrollHeight, clientHeight } = this.#box;
    const isAtEnd = scrollHeight - scrollTop - clientHeight < 30 && (this.#isFollowing || !this.#unread);
    if (isAtEnd === this.#isFollowing) return;
    this.#isFollowing = isAtEnd;
    this.#showStatus();
  }

  #showStatus() {
    const toEnd = h("button", { onclick: () => this.#do(() => this.#readEnd()) }, this.spec.isLive ? "Follow" : "Go to the end");
    const following = this.#hasAll ? h("span.soft", "The task has ended") : !this.#problem && h("span.soft.following", "Following");
    keepingFocus(() => {
      this.#earlier.hidden = !this.#marks[0]?.hasEarlier;
      this.#later.hidden = this.#isFollowing || !this.#unread;
    });
    this.#text.dataset.empty = this.#problem || (!this.#terminal ? "Reading…" : this.#hasAll ? "Nothing was written here." : "Nothing has been written here yet.");
    show(this.#status, h("span.soft", this.#problem || bytes(this.#size)), this.#isFollowing ? following : toEnd);
  }
}

customElements.define("gx-log", LogView);
