// Numbers and times, in words.
import { now } from "./address.js";

export const NONE = "–";
export const count = (number, noun) => `${number.toLocaleString()} ${noun}${number === 1 ? "" : "s"}`;
export const percent = (value) => (value == null ? NONE : `${Math.round(value)}%`);
export const sum = (numbers) => numbers.reduce((total, number) => total + (number ?? 0), 0);
export const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1) + (/[.!?]$/.test(text) ? "" : ".");

export function bytes(value) {
  if (value == null) return NONE;
  const power = Math.min(Math.floor(Math.log2(Math.max(value, 1)) / 10), 4);
  const scaled = value / 1024 ** power;
  return `${+scaled.toFixed(scaled < 100 ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function duration(seconds) {
  if (seconds == null) return NONE;
  if (seconds < 60) return `${+Math.max(seconds, 0).toFixed(seconds < 10 ? 1 : 0)}s`;
  const [large, small, size, parts] = seconds < 3600 ? ["m", "s", 1, 60] : seconds < 86400 ? ["h", "m", 60, 60] : ["d", "h", 3600, 24];
  const total = Math.floor(seconds / size);
  return `${Math.floor(total / parts)}${large}${total % parts ? ` ${total % parts}${small}` : ""}`;
}

export const ago = (at) => (now - at < 5 ? "just now" : `${duration(Math.round(now - at)).split(" ")[0]} ago`);
export const moment = (at) => new Date(at * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });
export const day = (at) => new Date(at * 1000).toLocaleDateString([], { month: "short", day: "numeric" });
export const clock = (at, seconds) =>
  new Date(at * 1000).toLocaleTimeString([], { hour: "2-digit", minute: "2-digit", second: seconds ? "2-digit" : undefined, hourCycle: "h23" });
export const hours = (value) => value.toLocaleString([], value < 1 ? { maximumSignificantDigits: 2 } : { maximumFractionDigits: value < 100 ? 1 : 0 });

/** Replaces control characters, and characters that reorder text, with visible signs. */
export const visible = (text) =>
  text.replace(/[\0-\x08\n-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g, (character) => {
    const code = character.charCodeAt(0);
    return code < 32 ? String.fromCharCode(0x2400 + code) : `\\u${code.toString(16).padStart(4, "0")}`;
  });
