// <gx-chart>: series over time, drawn by uPlot in the page's colours.
import { h, show } from "./dom.js";
import { clock, day } from "./format.js";

const DAY = 86400;

function timeTicks(plot, ticks, axis, space, step) {
  const isLong = plot.scales.x.max - plot.scales.x.min > DAY;
  const label = (at) => (step >= DAY || (isLong && clock(at) === "00:00") ? day(at) : clock(at, step < 60));
  return ticks.map((at) => (Number.isInteger(at) ? label(at) : ""));
}

/** A chart. Its `spec` has `at`, `height`, and `series` of {label, values, colour, format, scale, fill, part}. It may
 * have `max`, `isBytes`, `barStep` for bars that are that many seconds wide, and `isBare` for no axes. */
class Chart extends HTMLElement {
  #spec; #plot; #shape; #tip;
  #redraw = () => this.#draw(true);
  #sizes = new ResizeObserver(() => this.#plot?.setSize(this.#size()));

  set spec(spec) {
    this.#spec = spec;
    if (this.isConnected) this.#draw();
  }

  connectedCallback() {
    this.#draw(true);
    this.#sizes.observe(this);
    addEventListener("theme", this.#redraw);
  }

  disconnectedCallback() {
    this.#plot.destroy();
    this.#sizes.disconnect();
    removeEventListener("theme", this.#redraw);
  }

  #size() {
    return { width: this.clientWidth, height: this.#spec.height };
  }

  #draw(anew) {
    const { at, series, barStep } = this.#spec;
    const data = [at, ...series.map(({ values, scale = 1 }) => values.map((value) => (value == null ? null : value * scale)))];
    const shape = JSON.stringify([series.map(({ label, colour }) => [label, colour]), barStep]);
    if (!anew && shape === this.#shape) return this.#plot.setData(data);
    this.#plot?.destroy();
    this.#shape = shape;
    this.replaceChildren((this.#tip = h(".tip", { hidden: true })));
    this.#plot = new uPlot(this.#options(), data, this);
  }

  #options() {
    const { series, isBare, isBytes, barStep } = this.#spec;
    const style = getComputedStyle(this), colour = (name) => style.getPropertyValue(`--${name}`).trim();
    const axis = { show: !isBare, stroke: colour("soft"), font: `11px ${style.fontFamily}`, ticks: { show: false } };
    return {
      ...this.#size(),
      padding: isBare ? [3, 0, 1, 0] : [10, 14, 0, 0],
      legend: { show: false },
      cursor: { y: false, drag: { x: false }, points: { show: !barStep && undefined, size: 7 } },
      scales: {
        x: barStep ? { range: (plot, least, most) => [this.#spec.at[0] - barStep / 2, this.#spec.at.at(-1) + barStep / 2] } : {},
        y: { range: (plot, least, most) => [0, this.#spec.max ?? (most * 1.15 || 1)] },
      },
      axes: [
        { ...axis, grid: { show: false }, size: 28, space: 80, values: timeTicks },
        {
          ...axis, grid: { stroke: colour("line"), width: 1 }, size: isBytes ? 60 : 44, space: 32,
          incrs: isBytes ? Array.from({ length: 50 }, (_, power) => 2 ** power) : undefined,
          values: (plot, ticks) => ticks.map(series[0].format),
        },
      ],
      series: [{}, ...series.map((one) => ({
        stroke: colour(one.colour),
        width: barStep ? 0 : one.fill === false && isBare ? 1.25 : 1.75,
        fill: barStep ? colour(one.colour) : one.fill === false ? undefined : `${colour(one.colour)}22`,
        paths: barStep ? uPlot.paths.bars({ size: [0.7, 56], radius: 0.08 }) : undefined,
        points: { show: false },
      }))],
      hooks: { setCursor: [(plot) => this.#point(plot)] },
    };
  }

  #point({ cursor: { idx: index, left }, over }) {
    const { at, series, barStep } = this.#spec;
    const known = index == null ? [] : series.filter(({ values }) => values[index] != null);
    if ((this.#tip.hidden = !known.length)) return;
    const when = barStep >= DAY ? day(at[index]) : `${day(at[index])}, ${clock(at[index], !barStep)}`;
    show(this.#tip, h(".soft", when), known.map(({ label, values, part = values, colour, format }) =>
      h("", h("i.swatch", { style: `background:var(--${colour})` }), `${label} `, h("b", format(part[index])))));
    const x = over.offsetLeft + left, width = this.#tip.offsetWidth;
    this.#tip.style.left = `${Math.max(x > this.clientWidth / 2 ? x - width - 12 : x + 12, 0)}px`;
  }
}
customElements.define("gx-chart", Chart);

export const chart = (label, spec) => h("gx-chart", { role: "img", "aria-label": label, style: `height:${spec.height}px`, spec });
export const legend = (series) => h("span.legend", series.map(({ label, colour }) => h("span", h("i.swatch", { style: `background:var(--${colour})` }), label)));
