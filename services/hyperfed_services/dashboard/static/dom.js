// Builds elements. Text only ever becomes a text node, so none of it can be markup.

const SVG = new Set(["svg", "path"]);
export const HANDLERS = ["onclick", "oninput", "onchange", "onsubmit", "onscroll"];
// Control characters, and those that would turn the text around them backwards.
const UNSEEN = /[\0-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069]/g;

export const plain = (text) =>
  String(text).replace(UNSEEN, (c) => `\\u${c.charCodeAt(0).toString(16).padStart(4, "0")}`);

/** `h("a.big", {href}, "text", [more])`. Children that are false, null or empty are left out. */
export function h(spec, ...children) {
  const [tag, ...classes] = spec.split(".");
  const element = SVG.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  if (classes.length) element.setAttribute("class", classes.join(" "));
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (HANDLERS.includes(name)) element[name] = value;
    // The content security policy refuses a style attribute, but not this.
    else if (name === "style") Object.assign(element.style, value);
    else if (value === true) element.setAttribute(name, "");
    else if (value || value === 0) element.setAttribute(name, plain(value));
  }
  for (const node of nodes(children)) element.append(node);
  return element;
}

export const nodes = (children) =>
  children
    .flat(Infinity)
    .filter((child) => child || child === 0)
    .map((child) => (child instanceof Node ? child : document.createTextNode(plain(child))));
