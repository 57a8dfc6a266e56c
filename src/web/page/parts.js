"use strict";
// Small pieces of the page. Text only ever becomes text nodes and attribute values, never markup.

/** @typedef {Node | string | number | false | null | undefined} Child */
/** @typedef {Record<string, string | number | false | null | undefined>} Attributes */

const SVG_TAGS = ["svg", "line", "rect", "text", "title", "svg:a"];

/** @type {(tag: string, attributes?: Attributes, ...children: (Child | Child[])[]) => Element} */
const h = (tag, attributes = {}, ...children) => {
  const element = SVG_TAGS.includes(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag.replace("svg:", ""))
    : document.createElement(tag);
  /** @type {(value: unknown) => boolean} */
  const isGiven = (value) => value !== false && value !== null && value !== undefined;
  for (const [name, value] of Object.entries(attributes)) {
    if (isGiven(value)) element.setAttribute(name, String(value));
  }
  for (const child of children.flat().filter(isGiven)) {
    element.append(child instanceof Node ? child : String(child));
  }
  return element;
};

/**
 * Changes only what differs, so that a refresh keeps focus, selection and scrolling.
 * @type {(parent: Element, wanted: Node[]) => void}
 */
const morph = (parent, wanted) => {
  while (parent.childNodes.length > wanted.length) parent.lastChild?.remove();
  wanted.forEach((next, index) => {
    const old = parent.childNodes[index];
    if (!old) {
      parent.append(next);
    } else if (old instanceof Element && next instanceof Element && old.nodeName === next.nodeName) {
      for (const name of old.getAttributeNames()) {
        if (!next.hasAttribute(name)) old.removeAttribute(name);
      }
      for (const { name, value } of next.attributes) {
        if (old.getAttribute(name) !== value) old.setAttribute(name, value);
      }
      morph(old, [...next.childNodes]);
    } else if (!old.isEqualNode(next)) {
      old.replaceWith(next);
    }
  });
};

/** @type {(view: string, query?: Attributes) => string} */
const link = (view, query = {}) => {
  const pairs = Object.entries(query).flatMap(([name, value]) => (value ? [[name, String(value)]] : []));
  return `#/${view}${pairs.length ? "?" : ""}${new URLSearchParams(pairs)}`;
};

/** @type {(millis: number) => string} */
const duration = (millis) => {
  const seconds = Math.round(millis / 1000);
  if (millis < 1000) return `${Math.max(0, Math.round(millis))}ms`;
  if (millis < 10_000) return `${Number((millis / 1000).toFixed(1))}s`;
  if (seconds < 60) return `${seconds}s`;
  if (seconds < 3600) return `${Math.floor(seconds / 60)}m ${seconds % 60}s`;
  if (seconds < 86_400) return `${Math.floor(seconds / 3600)}h ${Math.floor(seconds / 60) % 60}m`;
  return `${Math.floor(seconds / 86_400)}d ${Math.floor(seconds / 3600) % 24}h`;
};

/** @type {(from: string, to: string) => number} */
const between = (from, to) => Date.parse(to) - Date.parse(from);

/**
 * `now` is the store's time: the browser's clock may be wrong.
 * @type {(time: string, now: string) => string}
 */
const relative = (time, now) => {
  const ahead = between(now, time);
  const size = duration(Math.max(1, Math.round(Math.abs(ahead) / 1000)) * 1000);
  return ahead > 0 ? `in ${size}` : `${size} ago`;
};

/** @type {Map<string, Intl.DateTimeFormat>} */
const formats = new Map();

/** @type {(time: string | number, zone: string) => string} */
const absolute = (time, zone) => {
  /** @type {Intl.DateTimeFormatOptions} */
  const options = { dateStyle: "short", timeStyle: "long", timeZone: zone };
  try {
    // Sweden writes dates as ISO 8601 does.
    const format = formats.get(zone) ?? new Intl.DateTimeFormat("sv-SE", options);
    formats.set(zone, format);
    return format.format(new Date(time));
  } catch {
    // The zone is newer than the browser.
    return new Date(time).toISOString();
  }
};

/** @type {(state: string) => string} */
const words = (state) => state.replace("_", " ");

/** @type {(state: string) => Element} */
const badge = (state) => h("span", { class: `badge ${state}` }, words(state));

/** @type {(text: Child) => Element} */
const small = (text) => h("small", { class: "wrap" }, text);

/** @type {(recent: string[]) => Element} */
const strip = (recent) =>
  h(
    "span",
    { class: "strip", role: "img", "aria-label": `Newest first: ${recent.map(words).join(", ") || "none"}` },
    recent.map((outcome) => h("i", { class: outcome, title: words(outcome) })),
  );

/** @type {(titles: string[], rows: (Child | Child[])[][], ifEmpty: string) => Element} */
const table = (titles, rows, ifEmpty) =>
  rows.length === 0
    ? h("p", { class: "empty" }, ifEmpty)
    : h(
        "table",
        {},
        h("thead", {}, h("tr", {}, titles.map((title) => h("th", { scope: "col" }, title)))),
        h("tbody", {}, rows.map((row) => h("tr", {}, row.map((cell) => h("td", {}, cell))))),
      );

/** @type {(href: string, isCurrent: boolean, ...children: Child[]) => Element} */
const chip = (href, isCurrent, ...children) =>
  h("a", { class: "chip", href, "aria-current": isCurrent && "true" }, ...children);

/** @type {(label: string, action: string, job: string, more?: Attributes) => Element} */
const actionButton = (label, action, job, more = {}) =>
  h("button", { type: "button", "data-action": action, "data-job": job, ...more }, label);
