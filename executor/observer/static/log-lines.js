// Turns a log's text into lines as a terminal would show them, but only ever as text and a few colours.
import { h } from "./dom.js";
import { visible } from "./format.js";

const ESCAPE = /(\x1b\[[0-?]*[ -/]*[@-~])/;

function marked(text, words) {
  const at = words ? text.toLowerCase().indexOf(words.toLowerCase()) : -1;
  return at < 0 ? text : [text.slice(0, at), h("mark", text.slice(at, at + words.length)), text.slice(at + words.length)];
}

/** What is left of a line once a progress bar has redrawn it. */
export const lastDrawn = (line) => line.slice(line.replace(/\r+$/, "").lastIndexOf("\r") + 1);

export function lineParts(line, words) {
  let colour = null;
  return line.replaceAll("\r", "").split(ESCAPE).map((part, index) => {
    if (index % 2 === 0) return colour ? h("span", { class: colour }, marked(visible(part), words)) : marked(visible(part), words);
    for (const code of part.endsWith("m") ? part.slice(2, -1).replace(/[34]8;(5;\d+|2;\d+;\d+;\d+)/g, "1").split(";") : []) {
      if (/^[39][1-6]$/.test(code)) colour = `ansi${code[1]}`;
      else if (/^(0*|[39][079])$/.test(code)) colour = null;
    }
    return null;
  });
}
