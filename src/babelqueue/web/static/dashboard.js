// Live refresh, selection and shortcuts. Every page and action also works without this script.
"use strict";

const LIVE_KEY = "babelqueue-live";
const RETRY_MS = 2000;
const DOWN = "[data-key=down]";
const main = document.querySelector("main");
const liveButton = document.querySelector("#live");
let timer;
let isFetching = false;

const isPaused = () => sessionStorage.getItem(LIVE_KEY) === "off" && !main.dataset.working;
const boxesIn = (node) => [...node.querySelectorAll("input[data-row]")];

// What the reader is in the middle of. A refresh leaves it exactly as it is.
function isInUse(node) {
  const selection = getSelection();
  const isPart = node.nodeType === Node.TEXT_NODE || node.hasAttribute?.("data-rows");
  if (isPart && !selection.isCollapsed && selection.containsNode(node, true)) return true;
  if (!node.hasAttribute?.("data-rows")) return false;
  // Rows come and go, and must not do so under a tick or under the keyboard's focus.
  return boxesIn(node).some((box) => box.checked) || node.querySelector("tbody :focus-visible");
}

// Changes `old` into `fresh` in place, so that focus, scroll positions and typed text stay.
function morph(old, fresh) {
  if (isInUse(old)) return;
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  if (old.hasAttribute("data-keep")) return;
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  morphChildren(old, fresh);
}

function morphChildren(old, fresh) {
  const keyOf = (node) => `${node.nodeName} ${node.getAttribute?.("data-key") ?? ""}`;
  const unmatched = new Map();
  for (const child of old.childNodes) {
    if (!unmatched.has(keyOf(child))) unmatched.set(keyOf(child), []);
    unmatched.get(keyOf(child)).push(child);
  }
  const pairs = [...fresh.childNodes].map((child) => [unmatched.get(keyOf(child))?.shift(), child]);
  for (const child of [...unmatched.values()].flat()) child.remove();
  let next = old.firstChild;
  for (const [match, child] of pairs) {
    const node = match ?? child;
    // Moving a node drops its focus and selection, so the others move around such a node.
    if (node === next || (match?.nodeType === Node.ELEMENT_NODE && holdsFocus(match))) {
      next = node.nextSibling;
    } else {
      old.insertBefore(node, next);
    }
    if (match) morph(match, child);
  }
}

function holdsFocus(element) {
  const selection = getSelection();
  return (
    element.contains(document.activeElement) ||
    (!selection.isCollapsed && selection.containsNode(element, true))
  );
}

// Each server process reads a long search for itself, so another may not have got as far.
const isBehind = (fresh) => Number(fresh.dataset.read) < Number(main.dataset.read);

async function refresh() {
  if (isFetching) return;
  isFetching = true;
  let status = "";
  try {
    const response = await fetch(location.href, {
      headers: { "X-Refresh": "1" },
      redirect: "manual",
      signal: AbortSignal.timeout(10000),
    });
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    if (response.type === "opaqueredirect" || [401, 403].includes(response.status)) {
      status = "You are no longer signed in. Reload the page.";
    } else if (!page.querySelector("main[data-dashboard]")) {
      throw new Error(response.statusText);
    } else if (page.querySelector(DOWN) && !document.querySelector(DOWN)) {
      // What is on screen is the last known state, and may hold a selection, so it stays.
      const cause = page.querySelector(`${DOWN} .notice`).textContent;
      status = `This page is out of date, because the broker or the state store cannot be read (${cause}). Trying again…`;
    } else if (!isBehind(page.querySelector("main"))) {
      morph(main, page.querySelector("main"));
      document.title = page.title;
    }
  } catch {
    status = "The dashboard's server is not answering, so this page is out of date. Trying again…";
  }
  const notice = document.querySelector("#offline");
  main.classList.toggle("stale", Boolean(status));
  if (notice.textContent !== status) notice.textContent = status;
  isFetching = false;
  showSelection();
  schedule(status ? RETRY_MS : undefined);
}

function schedule(delay = Number(main.dataset.refresh)) {
  clearTimeout(timer);
  if (liveButton) {
    liveButton.hidden = !main.dataset.refresh;
    liveButton.setAttribute("aria-pressed", !isPaused());
    liveButton.textContent = isPaused() ? "Frozen" : "Live";
  }
  if (main.dataset.refresh && !isPaused() && !document.hidden) timer = setTimeout(refresh, delay);
}

function showSelection() {
  for (const rows of document.querySelectorAll("[data-rows]")) {
    const boxes = boxesIn(rows);
    const count = boxes.filter((box) => box.checked).length;
    for (const button of rows.querySelectorAll("[data-needs-selection]")) button.disabled = !count;
    for (const label of rows.querySelectorAll("[data-selected]")) {
      label.textContent = count ? `${count} selected` : "";
    }
    for (const all of rows.querySelectorAll("[data-all]")) {
      all.checked = count > 0 && count === boxes.length;
      all.indeterminate = count > 0 && count < boxes.length;
    }
  }
}

document.addEventListener("change", ({ target }) => {
  if (target.matches("[data-all]")) {
    for (const box of boxesIn(target.closest("[data-rows]"))) box.checked = target.checked;
  }
  showSelection();
});

document.addEventListener("keydown", (event) => {
  const search = document.querySelector("input[type=search]");
  const isTyping = event.target.matches("input:not([type=checkbox]), select");
  if (event.key === "/" && search && !isTyping && !event.ctrlKey && !event.metaKey) {
    event.preventDefault();
    search.select();
    search.focus();
  }
});

liveButton?.addEventListener("click", () => {
  sessionStorage.setItem(LIVE_KEY, isPaused() ? "on" : "off");
  schedule(0);
});
document.addEventListener("visibilitychange", () => schedule(0));
addEventListener("pageshow", () => {
  showSelection();
  schedule();
});
