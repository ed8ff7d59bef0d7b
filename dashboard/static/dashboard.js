// The pages work without this. It keeps them fresh, and shows times in the viewer's zone.
"use strict";

const REFRESH_MS = 2000;
const COUNTING_MS = 400;
const GIVE_UP_MS = 15000;
const IN_USE_MS = 30000; // after the last touch, key or movement
const SENDING_MS = 3000;
const NOTICE_MS = 10000;
const SETTLE_MS = 800; // for which a button that is new, or has moved, takes no click
const MOST_HELD_ROWS = 100;
const THEME = "tickwright-theme";

// Times

const CLOCK = { hour: "numeric", minute: "2-digit" };
const DAY = { month: "short", day: "numeric" };
const FORMATS = {
  full: { year: "numeric", ...DAY, ...CLOCK, second: "2-digit", timeZoneName: "short" },
  minute: { ...DAY, ...CLOCK },
  day: { weekday: "short", ...DAY },
  clock: CLOCK,
};
const formatters = Object.fromEntries(
  Object.entries(FORMATS).map(([name, format]) => [name, new Intl.DateTimeFormat([], format)]),
);

function localize(root) {
  for (const element of root.querySelectorAll("[data-at]")) {
    const { at, style, more = "" } = element.dataset;
    element.textContent = formatters[style].format(new Date(at)) + more;
  }
  for (const element of root.querySelectorAll("time[data-hint]")) {
    element.title = formatters.full.format(new Date(element.dateTime));
  }
}

// A click does only what was meant

const ACTING = "form[method=post] button";
let isSending = false;

function settle(button) {
  button.setAttribute("aria-disabled", "true");
  setTimeout(() => button.removeAttribute("aria-disabled"), SETTLE_MS);
}

function placesOfButtons(page) {
  const buttons = [...page.querySelectorAll(ACTING)];
  return new Map(buttons.map((button) => [button, button.getBoundingClientRect().top]));
}

function guardClicks(page) {
  page.addEventListener("click", (event) => {
    const button = event.target.closest(ACTING);
    // `detail` counts the clicks of a pointer. A key has none, and can't miss its button.
    const isUnmeant = event.detail > 1 || (event.detail && button?.hasAttribute("aria-disabled"));
    if (button && isUnmeant) event.preventDefault();
  });
  page.addEventListener("submit", (event) => {
    if (event.target.method !== "post") return;
    if (isSending) return event.preventDefault();
    // No event tells that the visitor has stopped the load. A form that is sent again acts once.
    event.target.setAttribute("data-keep", "");
    isSending = true;
    setTimeout(() => (isSending = false), SENDING_MS);
  });
  addEventListener("pageshow", () => (isSending = false));
  // The click that has led here may have a second one on its way.
  if (document.querySelector("#notice, [role=alert]:not([hidden]), .dialog")) {
    page.querySelectorAll(ACTING).forEach(settle);
  }
}

// Refreshing changes only the nodes that differ, so the browser itself keeps the scroll position
// and the focus. While the page is in use, its rows also keep their order and their place.

const ROW = "tr[data-key], [data-row]";
const OUR_ATTRIBUTES = ["open", "aria-disabled"];

function identity(node) {
  return `${node.nodeName} ${node.dataset?.key ?? ""}`;
}

function isRow(node) {
  return node.nodeType === Node.ELEMENT_NODE && node.matches(ROW);
}

function hasControlsBelow(element) {
  const last = [...document.querySelectorAll(`${ACTING}, .pager a`)].pop();
  return last?.getBoundingClientRect().top >= element.getBoundingClientRect().bottom;
}

// `hold` is null, or an object in which it notes whether it has left anything undone.
function update(shown, fresh, hold) {
  if (shown.isEqualNode(fresh)) return;
  if (shown.nodeType !== Node.ELEMENT_NODE) {
    shown.nodeValue = fresh.nodeValue;
    return;
  }
  if (shown.matches("[data-keep]")) return;
  for (const name of new Set([...shown.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (OUR_ATTRIBUTES.includes(name) || shown.getAttribute(name) === value) continue;
    if (value === null) shown.removeAttribute(name);
    else shown.setAttribute(name, value);
  }
  updateChildren(shown, fresh, hold);
}

function updateChildren(parent, fresh, hold) {
  const spare = new Map();
  for (const child of parent.childNodes) {
    if (!spare.has(identity(child))) spare.set(identity(child), []);
    spare.get(identity(child)).push(child);
  }
  let wanted = [...fresh.childNodes].map((child) => {
    const match = spare.get(identity(child))?.shift();
    if (match) update(match, child, hold);
    return match ?? child;
  });
  if (hold) wanted = withRowsInPlace(parent, wanted, hold);
  const kept = new Set(wanted);
  for (const child of [...parent.childNodes]) {
    if (!kept.has(child)) child.remove();
  }
  let next = parent.firstChild;
  for (const child of wanted) {
    // To move a node would cost it the focus, so the others move around it.
    const mustStay = child.parentNode === parent && child.contains(document.activeElement);
    if (child === next || mustStay) next = child.nextSibling;
    else parent.insertBefore(child, next);
  }
}

// A row that has gone stays, without its buttons. New rows go last, if that pushes no button.
function withRowsInPlace(parent, wanted, hold) {
  const shown = [...parent.childNodes].filter(isRow);
  const rows = wanted.filter(isRow);
  if (!shown.length) return wanted;
  for (const row of shown) row.toggleAttribute("data-gone", !rows.includes(row));
  const room = hasControlsBelow(parent) ? 0 : Math.max(MOST_HELD_ROWS - shown.length, 0);
  const held = [...shown, ...rows.filter((row) => !shown.includes(row)).slice(0, room)];
  hold.isBehind ||= held.length !== rows.length || held.some((row, index) => row !== rows[index]);
  const others = wanted.filter((node) => !isRow(node));
  const first = rows.length ? wanted.indexOf(rows[0]) : others.length;
  return [...others.slice(0, first), ...held, ...others.slice(first)];
}

class Refresher {
  usedAt = Date.now();
  isPressed = false;
  outage = document.getElementById("outage");
  held = document.getElementById("held");

  constructor(page) {
    this.page = page;
    this.addressOfNotice = location.href;
    // What an action did is told once, and not to whoever gets the address.
    if (page.dataset.live) history.replaceState(null, "", page.dataset.live);
    for (const kind of ["pointermove", "pointerdown", "pointerup", "pointercancel", "keydown", "scroll"]) {
      addEventListener(kind, (event) => {
        this.usedAt = Date.now();
        this.isPressed = event.buttons === 1;
      });
    }
    page.addEventListener("input", ({ target }) => target.form?.setAttribute("data-keep", ""));
    this.held.querySelector("button").addEventListener("click", () => {
      getSelection().removeAllRanges();
      this.refresh({ mayHold: false });
    });
  }

  async run() {
    while (this.page.matches("[data-live], [data-counting]")) {
      const pause = this.page.matches("[data-counting]") ? COUNTING_MS : REFRESH_MS;
      await new Promise((resolve) => setTimeout(resolve, pause));
      if (!document.hidden) await this.refresh({ mayHold: true });
    }
  }

  async refresh({ mayHold }) {
    const notice = document.getElementById("notice");
    let response, fresh;
    try {
      const options = { redirect: "manual", signal: AbortSignal.timeout(GIVE_UP_MS) };
      response = await fetch(notice ? this.addressOfNotice : location.href, options);
      fresh = new DOMParser().parseFromString(await response.text(), "text/html");
    } catch (error) {
      console.warn(error);
      return isSending || this.tellOutage("The dashboard's server doesn't answer.");
    }
    const content = fresh.getElementById("page");
    if (!content) {
      const isSignedOut = response.type === "opaqueredirect" || [401, 403].includes(response.status);
      return this.tellOutage(isSignedOut ? "You are signed out." : `Error ${response.status}.`, isSignedOut);
    }
    if (response.status >= 500 && !this.page.querySelector("[data-trouble]")) {
      return this.tellOutage(content.querySelector("[data-trouble]").dataset.trouble);
    }
    this.tellOutage(null);
    if (!fresh.getElementById("notice")) notice?.remove(); // it is no longer true
    if (!isSending && !this.isPressed) this.show(content, mayHold);
    document.title = fresh.title;
  }

  show(content, mayHold) {
    const selection = getSelection();
    if (!selection.isCollapsed && selection.containsNode(this.page, true)) {
      return this.tellHeld("The refresh is held while text is selected.");
    }
    const isInUse = this.page.matches(":hover") || Date.now() - this.usedAt < IN_USE_MS;
    const hold = mayHold && isInUse ? { isBehind: false } : null;
    const before = placesOfButtons(this.page);
    localize(content);
    update(this.page, content, hold);
    for (const [button, top] of placesOfButtons(this.page)) {
      if (!(Math.abs(before.get(button) - top) < 4)) settle(button);
    }
    this.tellHeld(hold?.isBehind ? "Rows are held in place while you use this page." : null);
  }

  tellHeld(text) {
    say(this.held, text);
  }

  tellOutage(trouble, isSignedOut = false) {
    const rest = "The figures here are old, and this page keeps trying.";
    say(this.outage, trouble && `${trouble.replace(/\.?$/, ".")} ${rest}`);
    this.outage.querySelector("a").hidden = !isSignedOut;
    this.page.toggleAttribute("data-stale", Boolean(trouble));
  }
}

function say(banner, text) {
  const words = banner.querySelector("span");
  if (words.textContent !== (text ?? "")) words.textContent = text ?? "";
  banner.hidden = !text;
}

// The rest

function offerThemes(button) {
  button.hidden = false;
  button.addEventListener("click", () => {
    const { dataset } = document.documentElement;
    const usual = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
    dataset.theme = (dataset.theme ?? usual) === "dark" ? "light" : "dark";
    localStorage.setItem(THEME, dataset.theme);
  });
}

addEventListener("DOMContentLoaded", () => {
  const page = document.getElementById("page");
  localize(page);
  offerThemes(document.getElementById("theme"));
  guardClicks(page);
  setTimeout(() => document.getElementById("notice")?.remove(), NOTICE_MS);
  document.getElementById("refusal")?.addEventListener("click", ({ target }) => target.remove());
  new Refresher(page).run();
});

const chosenTheme = localStorage.getItem(THEME);
if (chosenTheme) document.documentElement.dataset.theme = chosenTheme;
