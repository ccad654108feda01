// A task's sandbox: a folder's entries, or the start of a file.
import { Refusal, address, ask, changed, query, taskPath } from "../address.js";
import { h } from "../dom.js";
import { NONE, bytes, sentence, visible } from "../format.js";
import { empty, pager, prose, since, table } from "../parts.js";

const download = (task, path) => address(`/download/${task.row.id}/file`, { path });

function trail(path) {
  const names = path.split("/").filter(Boolean);
  return h("nav.trail", { "aria-label": "Folders" }, h("a", { href: changed({ path: null, page: null }) }, "sandbox"),
    names.map((name, index) => [h("span.soft", "/"), h("a", { href: changed({ path: names.slice(0, index + 1).join("/"), page: null }) }, visible(name.replaceAll("%25", "%")))]));
}

function folder(task, { entries, path }) {
  if (!entries.length) return empty("This folder is empty", path === "output" && prose("What the task writes to `$GPUEXEC_OUTPUT` appears here."));
  const name = (entry) => [
    entry.kind === "other" ? h("span.entry.other", entry.name) : h("a.entry", { class: entry.kind, href: changed({ path: entry.path, page: null }) }, entry.name),
    entry.link != null && h("span.soft", ` → ${entry.link}${entry.size == null ? " (not in the sandbox)" : ""}`),
  ];
  return table([
    ["Name", name, "grow"],
    ["Size", (entry) => (entry.kind === "file" ? bytes(entry.size) : h("span.soft", NONE)), "number"],
    ["Changed", (entry) => entry.modified && since(entry.modified), "wide number soft"],
    [h("span.unseen", "Download"), (entry) => entry.kind === "file" && h("a", { href: download(task, entry.path), download: true, "aria-label": `Download ${entry.name}` }, "Download"), "wide number"],
  ], entries, (entry) => entry.path);
}

function file(task, { text, is_cut, path, size, modified }) {
  if (/\.(png|jpe?g|gif|webp)$/i.test(path) && text == null && size < 20 << 20) {
    return h(".padded", h("img.preview", { src: `${download(task, path)}&changed=${modified}`, alt: path }));
  }
  if (!text) return text == null ? empty("This is not a text file", "Download it to open it.") : empty("This file is empty");
  return [h("pre", { tabindex: 0 }, text.split(/\r?\n/).map(visible).join("\n")), is_cut && h("p.padded.soft", "This is only its start. Download it for the rest.")];
}

export async function filesTab(task) {
  const { path = "", page } = query();
  const found = await ask(`${taskPath(task.row.id)}/files`, { path, page }).catch((error) => (error instanceof Refusal ? error : Promise.reject(error)));
  const content = found instanceof Refusal ? empty(sentence(found.message), prose(found.remedy))
    : found.kind === "folder" ? folder(task, found) : found.kind === "file" ? file(task, found) : empty("This is neither a file nor a folder");
  return [
    h(".toolbar", trail(path), found.kind === "folder" && h("span.soft", `${found.count.toLocaleString()} ${found.count === 1 ? "entry" : "entries"}`),
      found.kind === "file" && [h("span.soft", bytes(found.size)), h("a.button", { href: download(task, path), download: true }, "Download")]),
    h(".card", { key: path }, content),
    found.kind === "folder" && pager("Pages of the folder", found),
  ];
}
