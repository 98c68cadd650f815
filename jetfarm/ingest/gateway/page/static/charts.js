// Lines over time. The legend gives the values under the pointer, or else the latest.

import { element, shape } from "./elements.js";
import { NONE, clock } from "./numbers.js";

const [HEIGHT, TOP, BOTTOM, LEFT] = [150, 8, 128, 46];
const TIME_TICKS_S = [0.001, 0.01, 0.1, 1, 10, 60, 600, 3600, 36000, 864000, 8640000];
const pointed = new Map(); // the step under the pointer, by chart, which outlasts a redraw

export function linear(values) {
  const half = Math.max(...values, 0.002) / 2;
  const unit = 10 ** Math.floor(Math.log10(half));
  const step = unit * [1, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 10].find((factor) => factor * unit >= half);
  return { ticks: [0, step, 2 * step], share: (value) => value / (2 * step) };
}

// Interactive jobs take a second and bulk ones an hour, and both must be legible.
export function logarithmic(values) {
  const low = TIME_TICKS_S.findLast((tick) => tick <= Math.min(...values, 3600)) ?? TIME_TICKS_S[0];
  const high = TIME_TICKS_S.find((tick) => tick > Math.max(...values, low)) ?? TIME_TICKS_S.at(-1);
  const ticks = TIME_TICKS_S.filter((tick) => low <= tick && tick <= high);
  return { ticks, share: (value) => Math.log(Math.max(value, low) / low) / Math.log(high / low) };
}

export function chart(place, { start_s, step_s }, series, { scale, words, filled, label }) {
  const width = Math.max(place.clientWidth, 200);
  const last = series[0].values.length - 1;
  const { ticks, share } = scale(series.flatMap((each) => each.values).filter((value) => value !== null));
  const x = (step) => (LEFT + ((width - LEFT) * step) / last).toFixed(1);
  const y = (value) => (BOTTOM - (BOTTOM - TOP) * share(value)).toFixed(1);
  const time = (step) => start_s + (step + 1) * step_s;

  const grid = ticks.flatMap((tick) => [
    shape("path", { class: "grid", d: `M${LEFT} ${y(tick)}H${width}` }),
    shape("text", { x: LEFT - 8, y: y(tick), dy: 4, "text-anchor": "end" }, words(tick)),
  ]);
  const times = ["start", "middle", "end"].map((anchor, at) =>
    shape("text", { x: x((last * at) / 2), y: HEIGHT - 4, "text-anchor": anchor }, clock(time((last * at) / 2))));
  const lines = series.map(({ kind, values }) => {
    const known = (step) => (values[step] ?? null) !== null;
    const point = (step) => `${x(step)} ${y(values[step])}`;
    const steps = [...values.keys()].filter(known);
    const line = steps.map((step) => `${known(step - 1) ? "L" : "M"}${point(step)}`).join("");
    const dots = steps.filter((step) => !known(step - 1) && !known(step + 1)).map((step) => `M${point(step)}h0`);
    return shape("g", { class: kind },
      filled && shape("path", { class: "area", d: `${line}V${BOTTOM}H${LEFT}Z` }),
      shape("path", { class: "line", d: line }),
      shape("path", { class: "line dots", d: dots.join("") }));
  });
  const cursor = shape("path", { class: "cursor" });
  const picture = shape("svg", { class: "chart", role: "img", "aria-label": label }, grid, times, lines, cursor);
  const legend = element("ul", { class: "legend" });

  function point(step) {
    pointed.set(place.id, step);
    cursor.setAttribute("d", step === undefined ? "" : `M${x(step)} ${TOP}V${BOTTOM}`);
    legend.replaceChildren(...series.map(({ name, kind, values }) => {
      const value = (step === undefined ? values.findLast((each) => each !== null) : values[step]) ?? null;
      const when = step === undefined ? "" : ` at ${clock(time(step), "medium")}`;
      return element("li", { class: kind }, `${name} ${value === null ? NONE : words(value)}${when}`);
    }));
  }
  place.onpointermove = ({ clientX }) => {
    const along = (clientX - place.getBoundingClientRect().left - LEFT) / (width - LEFT);
    point(Math.max(0, Math.min(last, Math.round(along * last))));
  };
  place.onpointerleave = () => point(undefined);
  point(pointed.get(place.id) <= last ? pointed.get(place.id) : undefined);
  place.replaceChildren(picture, legend);
}
