// Chooses the page for the address, keeps it current, and asks for a token when there is none.

import { cluster } from "./cluster.js";
import { h, plain, update } from "./dom.js";
import { fleet } from "./fleet.js";
import { call, follow, forgetToken, keepToken, token } from "./hub.js";
import { list } from "./list.js";
import { here, route } from "./route.js";
import { signIn } from "./sign-in.js";
import { empty } from "./widgets.js";
import { workload } from "./workload.js";

const [top, trouble, main] = ["top", "trouble", "page"].map((id) => document.getElementById(id));
const FAULTS = { 400: "That can't be shown", 403: "Not allowed", 404: "Not found" };
const PATIENCE_SECONDS = 45;

let caller = "";
let refusal = "";
/** The open page: what it has asked for, its last view or fault, and how to stop it. */
let shown = {};

function pageFor({ path, query }) {
  if (!path.length) return fleet(query);
  if (path[0] === "clusters" && path.length === 2) return cluster(path[1], query);
  if (path[0] === "workloads" && path.length === 1) return list(query);
  if (path[0] === "workloads" && path.length === 4) return workload(path.slice(1), query);
  return { title: "Not found" };
}

function header() {
  const [place = ""] = route().path;
  const item = (to, text) =>
    h("a", { href: `#/${to}`, "aria-current": to === place && "page" }, text);
  const state = shown.fault?.passing ? ["warn", "Reconnecting"] : shown.live && ["good", "Live"];
  return [
    h("a.brand", { href: "#/" }, h("img", { src: "icon.svg", alt: "" }), h("span", "hyperfed")),
    token() && [
      h("nav", item("", "Fleet"), item("workloads", "Workloads")),
      h("span.state", { role: "status" }, state && h(`span.badge.${state[0]}`, state[1])),
      h("span.caller", caller),
      h("button.quiet", { onclick: () => signOut("") }, "Sign out"),
    ],
  ];
}

function content() {
  const { page, view, fault } = shown;
  if (!token()) return signIn(refusal, enter);
  const back = page.back ?? h("a", { href: "#/workloads" }, "All workloads");
  if (!page.method) return empty("Not found", "The dashboard has no such page. ", back);
  if (fault && !fault.passing)
    return empty(FAULTS[fault.status] ?? "Error", `${fault.message}. `, back);
  return view ? page.draw(view) : h("p.loading", "Loading…");
}

function draw() {
  const { page, view, fault } = shown;
  document.title = `${plain(token() ? page.title : "Sign in")} · hyperfed`;
  update(top, header());
  const stale = view ? " What you see may be out of date." : "";
  update(trouble, fault?.passing && `No contact: ${fault.message}. Trying again.${stale}`);
  update(main, content());
  main.setAttribute("aria-busy", Boolean(token() && page.method && !shown.live && !fault));
}

function close() {
  shown.stop?.();
  shown.stop = null;
}

/** The stream stays if only the drawing differs, and the old view until the new one comes. */
function open() {
  const address = route();
  const page = pageFor(address);
  const [place, asked] = [address.path.join("/"), JSON.stringify(page.request)];
  const same = place === shown.place;
  // A browser gives a site only six connections, so a hidden tab gives its own back.
  const wanted = token() && page.method && !document.hidden;
  if (!same) scrollTo(0, 0);
  if (!same || asked !== shown.asked || !wanted) {
    close();
    shown.page?.leave?.();
    shown = { place, asked, view: same && token() ? shown.view : null };
  }
  shown.page = page;
  if (wanted && !shown.stop) shown.stop = subscribe(page);
  draw();
}

function subscribe({ method, request }) {
  return follow(method, () => request, {
    patience: PATIENCE_SECONDS,
    // A workload may be made again, and a cluster may join.
    mends: (fault) => fault.status === 404,
    onData(view) {
      Object.assign(shown, { view, live: true, fault: null });
      if (!caller) identify();
      draw();
    },
    onFault(fault) {
      if (fault.status === 401) return signOut(fault.message);
      Object.assign(shown, { fault, live: false });
      if (!fault.passing) shown.page.leave?.();
      draw();
    },
  });
}

async function identify() {
  caller = (await call("WhoAmI", {}).catch(() => ({}))).name ?? "";
  draw();
}

function signOut(why) {
  forgetToken();
  [caller, refusal] = ["", why];
  open();
}

async function enter(secret) {
  try {
    if (!/^[ -~]+$/.test(secret))
      throw new Error("a token has only ASCII letters, digits and signs");
    caller = (await call("WhoAmI", {}, secret)).name;
    keepToken(secret);
    refusal = "";
  } catch (fault) {
    refusal = fault.message;
  }
  open();
}

/** A link from `hyperfed dashboard` carries a key, or a ticket for one. */
async function arrive() {
  const { key, ticket } = route().query;
  if (key || ticket) {
    history.replaceState(null, "", here({ key: "", ticket: "" }));
    close();
    try {
      keepToken(key ?? (await call("Redeem", {}, ticket)), { everyTab: true });
      caller = "";
    } catch (fault) {
      refusal = fault.message;
    }
  }
  open();
}

addEventListener("hashchange", arrive);
await arrive();
addEventListener("storage", open);
document.addEventListener("visibilitychange", open);
// Ages and running bars move on their own.
setInterval(() => document.hidden || draw(), 2000);
