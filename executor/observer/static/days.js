// Lets the reader choose days. The address has them as `from` and `to`, which both count whole, in the reader's zone.
import { changed, go, query } from "./address.js";
import { h } from "./dom.js";

function midnight(date, daysLater) {
  const at = new Date(`${date}T00:00`);
  at.setDate(at.getDate() + daysLater);
  // Text that is no date goes to the server as it is, and is refused there in words.
  return isNaN(at) ? date : at.toISOString();
}

/** Returns the `since` and `until` to ask the server for. */
export function instants(from = query().from, to = query().to) {
  const { since, until } = query();
  return from || to ? { since: from && midnight(from, 0), until: to && midnight(to, 1) } : { since, until };
}

export function days() {
  const field = (key, label) => h("label", { key }, h("span.soft", label), h("input", {
    type: "date", value: query()[key] ?? "", min: "2000-01-01", max: "2999-12-31",
    // While a year is being typed, the field holds one such as 0020.
    onchange: ({ target }) => target.validity.valid && go(changed({ [key]: target.value, since: null, until: null, page: null }), { replace: true }),
  }));
  return h("span.days", { key: "days" }, field("from", "From"), field("to", "To"));
}
