// Small parts that several pages use.

import { h } from "./dom.js";
import { now } from "./hub.js";
import { here, route } from "./route.js";

const TONES = {
  good: ["Completed", "Succeeded", "Ready"],
  busy: ["Running", "Starting", "Creating", "Checking"],
  warn: ["Pending", "Degraded", "Unknown", "Joining", "Draining", "Cordoned", "Unconfirmed", "Warning"],
  bad: ["Failed", "Aborted", "Terminated", "Disconnected", "Evicted"],
};

export const tone = (phase, otherwise = "idle") =>
  Object.keys(TONES).find((name) => TONES[name].includes(phase)) ?? otherwise;

export const badge = (phase) => h(`span.badge.${tone(phase)}`, phase);

export const number = (value) => value.toLocaleString("en", { maximumFractionDigits: 3 });

export const counted = (count, word) => `${number(count)} ${word}${count === 1 ? "" : "s"}`;

export const sum = (values) => values.reduce((total, value) => total + value, 0);

export const seconds = (time) => (typeof time === "string" ? Date.parse(time) / 1000 : time);

export function duration(length) {
  const whole = Math.max(Math.floor(length), 0);
  const units = [
    [86400, "d"],
    [3600, "h"],
    [60, "m"],
    [1, "s"],
  ];
  const at = units.findIndex(([size]) => whole >= size || size === 1);
  const [[size, unit], [small, part] = []] = units.slice(at);
  const rest = small && whole < 10 * size && Math.floor((whole % size) / small);
  return `${Math.floor(whole / size)}${unit}${rest ? ` ${rest}${part}` : ""}`;
}

export const date = (time) => new Date(seconds(time) * 1000);

export const age = (time, suffix = "") =>
  h("time", { title: date(time).toLocaleString() }, duration(now() - seconds(time)) + suffix);

export const percent = (share) => `${Math.min(Math.max(share, 0), 1) * 100}%`;

export const meter = (share, label, color = "busy") =>
  h(
    `div.meter.${color}`,
    { role: "meter", "aria-label": label, "aria-valuenow": Math.round(share * 100) },
    h("div", { style: { width: percent(share) } }),
  );

export const section = (title, content, aside) =>
  h("section", { "aria-label": title }, h("div.heading", h("h2", title), aside), content);

export const empty = (title, ...advice) => h("div.card.empty", h("strong", title), h("p", advice));

/** Each column is [heading, cell of a row, class]. On a phone, a row of `stacked` is a block. */
export function table(columns, rows, style = "stacked") {
  const cell = (tag, kind) => (kind ? `${tag}.${kind}` : tag);
  const line = (row) =>
    h(
      "tr",
      columns.map(([title, of, kind]) => h(cell("td", kind), { "data-label": title }, of(row))),
    );
  const head = h(
    "tr",
    columns.map(([title, , kind]) => h(cell("th", kind), title)),
  );
  return h("div.card.scroll", h(`table.${style}`, h("thead", head), h("tbody", rows.map(line))));
}

/** A menu for one field of the address. A value that isn't among `values` is still shown. */
export function menu(field, label, all, values, chosen = "", changes = {}) {
  const onchange = ({ target }) => location.assign(here({ ...changes, [field]: target.value }));
  const option = (value) => {
    const element = h("option", { selected: value === chosen }, value || all);
    element.value = value;
    return element;
  };
  return h(
    "select",
    { "aria-label": label, onchange },
    [...new Set(["", ...values, chosen])].map(option),
  );
}

let typing;

/** A box for the field `search` of the address. */
export function searchBox(placeholder, value, changes = {}) {
  const oninput = ({ target }) => {
    const place = route().path.join();
    const go = () => location.replace(here({ ...changes, search: target.value }));
    clearTimeout(typing);
    typing = setTimeout(() => route().path.join() === place && go(), 150);
  };
  return h("input", { type: "search", "aria-label": "Search", placeholder, value, oninput });
}

/** Terms with their values. One without a value is left out. */
export function factList(known) {
  const given = Object.entries(known).filter(([, value]) => value);
  return h(
    "dl.facts",
    given.map(([term, value]) => h("div", h("dt", term), h("dd", value))),
  );
}

export function toggle(field, label, on) {
  const onchange = ({ target }) => location.replace(here({ [field]: target.checked && "1" }));
  return h("label.toggle", h("input", { type: "checkbox", checked: Boolean(on), onchange }), label);
}

const STEP = 100;

/** The first hundred of `items`, and a link for more, since a job may have thousands. */
export function some(items, field, query) {
  const count = Number(query[field]) || STEP;
  return [items.slice(0, count), more(field, count + 5 * STEP, items.length - count)];
}

/** A link that raises a field of the address to `count`, if anything is left to show. */
export const more = (field, count, left) =>
  left > 0 && h("a.more", { href: here({ [field]: count }) }, `Show more (${number(left)} left)`);
