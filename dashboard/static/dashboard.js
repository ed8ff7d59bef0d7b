// The pages work without this. It keeps them fresh, and shows times in the viewer's zone.
"use strict";

const REFRESH_MS = 2000;
const COUNTING_MS = 400;
const GIVE_UP_MS = 15000;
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

// Refreshing changes only the nodes that differ, so the browser itself keeps the scroll position,
// the focus and what has been typed.

function isSelected(node) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.getRangeAt(0).intersectsNode(node);
}

function identity(node) {
  return `${node.nodeName} ${node.dataset?.key ?? ""}`;
}

function update(shown, fresh) {
  if (shown.isEqualNode(fresh)) return;
  if (shown.nodeType !== Node.ELEMENT_NODE) {
    if (!isSelected(shown)) shown.nodeValue = fresh.nodeValue;
    return;
  }
  for (const name of shown.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) shown.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (shown.getAttribute(name) !== value) shown.setAttribute(name, value);
  }
  updateChildren(shown, fresh);
}

function updateChildren(parent, fresh) {
  const spare = Map.groupBy(parent.childNodes, identity);
  const wanted = [...fresh.childNodes].map((child) => {
    const match = spare.get(identity(child))?.shift();
    if (match) update(match, child);
    return match ?? child;
  });
  for (const child of [...spare.values()].flat()) {
    if (!isSelected(child)) child.remove();
  }
  let next = parent.firstChild;
  for (const child of wanted) {
    // To move a node would cost it the selection or the focus, so the others move around it.
    const mustStay =
      child.parentNode === parent && (isSelected(child) || child.contains(document.activeElement));
    if (child === next || mustStay) next = child.nextSibling;
    else parent.insertBefore(child, next);
  }
}

// Returns what went wrong, if anything did.
async function refresh(page) {
  const signal = AbortSignal.timeout(GIVE_UP_MS);
  const response = await fetch(location.href, { redirect: "manual", signal });
  const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
  const content = fresh.getElementById("page");
  if (!content) {
    const isSignedOut = response.type === "opaqueredirect" || [401, 403].includes(response.status);
    return isSignedOut ? "You are signed out. Reload to sign in." : `Error ${response.status}.`;
  }
  if (response.status >= 500 && !page.querySelector("[data-trouble]")) {
    return `${content.querySelector("[data-trouble]").dataset.trouble}.`;
  }
  localize(content);
  update(page, content);
  document.title = fresh.title;
  return null;
}

async function keepFresh(page) {
  const outage = document.getElementById("outage");
  while (page.matches("[data-live], [data-counting]")) {
    const pause = page.matches("[data-counting]") ? COUNTING_MS : REFRESH_MS;
    await new Promise((resolve) => setTimeout(resolve, pause));
    if (document.hidden) continue;
    const trouble = await refresh(page).catch((error) => {
      console.warn(error);
      return "The dashboard's server doesn't answer.";
    });
    const text = trouble ? `${trouble} The figures below are old, and this page keeps trying.` : "";
    if (outage.textContent !== text) outage.textContent = text;
    outage.hidden = !trouble;
  }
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

// What an action did is told once, and not to whoever gets the address.
function forgetNotice() {
  history.replaceState(null, "", location.href.replace(/[?&]did=\w+&to=\d+$/, ""));
}

addEventListener("DOMContentLoaded", () => {
  const page = document.getElementById("page");
  localize(page);
  forgetNotice();
  offerThemes(document.getElementById("theme"));
  keepFresh(page);
});

const chosenTheme = localStorage.getItem(THEME);
if (chosenTheme) document.documentElement.dataset.theme = chosenTheme;
