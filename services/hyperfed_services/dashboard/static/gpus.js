// Shows counts of GPUs. Each count is a row of `hyperfed get gpus`, or a sum of such rows.

import { h } from "./dom.js";
import { age, counted, number, percent } from "./widgets.js";

export const typeName = ({ type, resource }) => type || resource;

/** The used GPUs and then the unhealthy ones fill it, so what stays empty is free. */
function bar(count) {
  const { total, free, used, unhealthy } = count;
  const part = (tone, gpus) => h(`div.${tone}`, { style: { width: percent(gpus / (total || 1)) } });
  const title = `${number(free)} free, ${number(used)} used, ${number(unhealthy)} unhealthy`;
  const taken = total ? Math.round((1 - free / total) * 100) : 0;
  return h(
    "div.meter",
    { role: "meter", "aria-label": `${typeName(count)} taken`, "aria-valuenow": taken, title },
    part("busy", used),
    part("bad", unhealthy),
  );
}

export const gang = ({ largestGang: { nodes, gpus } }) =>
  nodes ? `${counted(nodes, "node")} × ${counted(gpus / nodes, "GPU")}` : "none";

export function usage(count) {
  const { total, free, used, unhealthy, autoscalable } = count;
  return h(
    "div.usage",
    h(
      "div",
      h("span.tight", h("strong", number(free)), ` of ${number(total)} free`),
      h("span.name", typeName(count)),
    ),
    bar(count),
    h(
      "div.faint.details",
      h(
        "span",
        `${number(used)} used`,
        unhealthy > 0 && [", ", h("span.bad.verdict", `${number(unhealthy)} unhealthy`)],
        autoscalable > 0 && `, ${number(autoscalable)} autoscalable`,
      ),
      h("span", `Largest gang: ${gang(count)}`),
    ),
  );
}

const unhealthy = ({ unhealthy: gpus }) => h(gpus ? "span.bad.verdict" : "span", number(gpus));

/** The columns that follow a count's type in a table. */
export const countColumns = (counts) =>
  [
    ["Use", bar, "wide"],
    ["Total", ({ total }) => number(total), "count"],
    ["Free", ({ free }) => h("strong", number(free)), "count"],
    ["Used", ({ used }) => number(used), "count"],
    ["Unhealthy", unhealthy, "count"],
    counts.some(({ autoscalable }) => autoscalable) && [
      "Autoscalable",
      ({ autoscalable }) => number(autoscalable),
      "count",
    ],
  ].filter(Boolean);

/** Says why the counts are old or missing, if they are. */
export const countTrouble = ({ trouble, countedAt }) =>
  trouble &&
  h(
    "p.notice.warn",
    `GPUs can't be counted: ${trouble}.`,
    countedAt && [" These figures are from ", age(countedAt, " ago"), "."],
  );
