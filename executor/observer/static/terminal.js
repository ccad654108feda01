// Turns a log's text into rows as a terminal would show them, but only ever as text and a few colours.
import { h } from "./dom.js";
import { visible } from "./format.js";

// A token is a control sequence, another escape that is passed over, or a character that moves the cursor.
const TOKEN = /\x1b\[([0-?]*)[ -/]*([@-~])|\x1b\][^\x07\x1b\r\n]*(?:\x07|\x1b\\)|\x1b[()][0-B]|[\r\n\x08]/g;
const UNFINISHED = /\x1b(\[[0-?]{0,40}|[()]|\][^\x07\x1b\r\n]{0,500})?$/;
const WIDEST = 1 << 16, LONGEST_MOVE = 200, PLAIN = "0";

/** A row's `colours` has one digit for each character of its `text`. A row with a `note` is the page's own remark. */
const newRow = (note) => ({ text: "", colours: "", note, isErased: false, isChanged: true, element: null });
const overwritten = (old, at, fresh, blank) => old.slice(0, at).padEnd(at, blank) + fresh + old.slice(at + fresh.length);

/** A screen with no bottom. It can begin in the middle of a log, and take in what came before later on. */
export class Terminal {
  rows = [newRow()];
  #y = 0; #x = 0; #colour = PLAIN; #unfinished = "";
  #origin = { row: this.rows[0], column: 0 };
  #hasTop;

  /** Without `hasTop`, a cursor that moves above the first row makes a new one, which stands for a row not yet read. */
  constructor(hasTop = true) {
    this.#hasTop = hasTop;
  }

  /** The cursor's place, which stays true when rows are added or dropped. */
  get place() {
    return { row: this.rows[this.#y], column: this.#x };
  }

  write(text) {
    text = this.#unfinished + text;
    this.#unfinished = text.slice(-600).match(UNFINISHED)?.[0] ?? "";
    text = text.slice(0, text.length - this.#unfinished.length);
    let done = 0;
    for (const { 0: token, 1: numbers, 2: command, index } of text.matchAll(TOKEN)) {
      this.#print(text.slice(done, index));
      done = index + token.length;
      if (command) this.#obey(command, numbers);
      else if (token === "\x08") this.#x = Math.max(this.#x - 1, 0);
      else if (token === "\r") this.#x = 0;
      else if (token === "\n") this.#newLine();
    }
    this.#print(text.slice(done));
    return this;
  }

  #print(text) {
    if (!text) return;
    if (this.#x >= WIDEST) this.#newLine();
    const row = this.rows[this.#y];
    row.text = overwritten(row.text, this.#x, text, " ");
    row.colours = overwritten(row.colours, this.#x, this.#colour.repeat(text.length), PLAIN);
    row.isChanged = true;
    this.#x += text.length;
  }

  #newLine() {
    this.#x = 0;
    if (++this.#y === this.rows.length) this.rows.push(newRow());
  }

  #up() {
    if (this.#y > 0 && !this.rows[this.#y - 1].note) this.#y--;
    else if (this.#y > 0 || !this.#hasTop) this.rows.splice(this.#y, 0, newRow());
  }

  #cut(row, column) {
    Object.assign(row, { text: row.text.slice(0, column), colours: row.colours.slice(0, column), isErased: true, isChanged: true });
  }

  #obey(command, numbers) {
    const count = Math.min(parseInt(numbers) || 1, LONGEST_MOVE), column = this.#x;
    if ("ABEF".includes(command)) {
      for (let step = 0; step < count; step++) "AF".includes(command) ? this.#up() : this.#newLine();
      this.#x = "AB".includes(command) ? column : 0;
    } else if (command === "C") this.#x += count;
    else if (command === "D") this.#x = Math.max(column - count, 0);
    else if (command === "G") this.#x = count - 1;
    else if (command === "K" && numbers !== "1") this.#cut(this.rows[this.#y], numbers === "2" ? 0 : column);
    // Clearing the whole screen would hide what a reader of a log has come for, so only what is below the cursor goes.
    else if (command === "J" && !parseInt(numbers)) this.rewind(this.place);
    else if (command === "m") this.#setColour(numbers);
  }

  #setColour(numbers) {
    for (const code of numbers.replace(/[34]8;(5;\d+|2;\d+;\d+;\d+)/g, "1").split(";")) {
      if (/^[39][1-6]$/.test(code)) this.#colour = code[1];
      else if (/^(0*|[39][079])$/.test(code)) this.#colour = PLAIN;
    }
  }

  /** Adds a remark below all rows. The text goes on beneath it. */
  noteBelow(note) {
    if (!this.rows.at(-1).text && this.rows.at(-1) !== this.#origin.row) this.rows.pop();
    this.rows.push(newRow(note), newRow());
    [this.#y, this.#x, this.#unfinished] = [this.rows.length - 1, 0, ""];
  }

  noteAbove(note) {
    this.rows.unshift(newRow(note));
    this.#y++;
  }

  /** Takes in a terminal that has shown the text before this one's. Rows that both have written are laid over each other. */
  prepend(earlier) {
    // A line that is longer than one answer of the server's goes on in the next row.
    if (earlier.#x > 0 && this.#origin.column === 0) earlier.#newLine();
    const top = earlier.#y - this.rows.indexOf(this.#origin.row), { row: current } = this.place;
    const first = earlier.rows.indexOf(earlier.#origin.row), above = earlier.rows.slice(0, Math.max(top, 0));
    for (let index = Math.max(top, 0); index < earlier.rows.length; index++) {
      const old = earlier.rows[index], row = (this.rows[index - top] ??= newRow()), { length } = row.text;
      if (row.isErased) continue;
      Object.assign(row, { text: row.text + old.text.slice(length), colours: row.colours + old.colours.slice(length), isErased: old.isErased, isChanged: true });
    }
    this.#origin = { row: above[first] ?? this.rows[first - top], column: 0 };
    this.rows = [...above, ...this.rows];
    this.#y = this.rows.indexOf(current);
    this.#hasTop = earlier.#hasTop;
  }

  /** The place at which the first text was written. */
  get origin() {
    return this.#origin;
  }

  /** Forgets the rows above a place, as if the text had begun there. */
  dropBefore(place) {
    const count = Math.min(this.rows.indexOf(place.row), this.#y);
    this.rows.splice(0, count);
    [this.#y, this.#origin, this.#hasTop] = [this.#y - count, place, false];
  }

  /** Moves the cursor back to a place, and forgets all that follows it. */
  rewind({ row, column }) {
    [this.#y, this.#x] = [this.rows.indexOf(row), column];
    this.rows.length = this.#y + 1;
    this.#cut(row, column);
    if (!this.rows.includes(this.#origin.row)) this.#origin = { row, column };
  }
}

/** Builds a row's text in its colours, with the first place that holds `words` highlighted. */
export function partsOf({ text, colours }, words) {
  const start = words ? text.toLowerCase().indexOf(words.toLowerCase()) : -1;
  const part = (from, to) => [...colours.slice(from, to).matchAll(/(.)\1*/g)].map(({ 0: run, 1: colour, index }) => {
    const shown = visible(text.slice(from + index, from + index + run.length));
    return colour === PLAIN ? shown : h("span", { class: `ansi${colour}` }, shown);
  });
  return start < 0 ? part(0) : [part(0, start), h("mark", part(start, start + words.length)), part(start + words.length)];
}
