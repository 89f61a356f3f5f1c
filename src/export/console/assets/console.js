// Refreshes the server-rendered pages, and sends their forms to the API. It never builds HTML
// from data.

const REFRESH_INTERVAL_MS = 5000;
const SEARCH_DELAY_MS = 150;
const TOAST_DURATION_MS = 6000;
const NUMBER_FIELDS = new Set(["id", "seconds", "through"]);
/** @type {Record<string, string>} */
const SECTION_KEYS = { o: "/", d: "/devices", m: "/map", e: "/events" };

const timeFormat = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });
/** The server's latest HTML for each live region, by id. @type {Map<string, string>} */
const renderedRegions = new Map();
let refreshController = new AbortController();
let searchTimer = 0;
let toastTimer = 0;
let previousKey = "";

/** @param {ParentNode} root */
function localizeTimes(root) {
  for (const time of root.querySelectorAll("time")) {
    const date = new Date(time.dateTime.replace(" ", "T"));
    if (!Number.isNaN(date.getTime())) time.textContent = timeFormat.format(date);
  }
}

/** Shows `text` in the element `id`, or hides it if `text` is empty.
 * @param {string} id
 * @param {string} text */
function setMessage(id, text) {
  const element = document.getElementById(id);
  if (!element) return;
  element.hidden = text === "";
  element.textContent = text;
}

/** @param {string} text
 * @param {boolean} isError */
function showToast(text, isError) {
  document.getElementById("toast")?.classList.toggle("critical", isError);
  setMessage("toast", text);
  clearTimeout(toastTimer);
  toastTimer = window.setTimeout(setMessage, TOAST_DURATION_MS * (isError ? 3 : 1), "toast", "");
}

/** Whether replacing `region` would discard a form or a text selection.
 * @param {Element} region */
function isInUse(region) {
  const selection = getSelection();
  const hasSelection = selection?.isCollapsed === false && region.contains(selection.anchorNode);
  return hasSelection || region.querySelector(".popover[open]") !== null;
}

/** Returns a selector that finds the equivalent of `element` after a refresh.
 * @param {Element} element */
function buildSelector(element) {
  if (element.matches("summary")) return `#${CSS.escape(element.parentElement?.id ?? "-")} > summary`;
  for (const name of ["id", "data-node", "href"]) {
    const value = element.getAttribute(name);
    if (value) return `[${name}="${CSS.escape(value)}"]`;
  }
  return null;
}

/** Replaces `region`, and keeps its focus and its open sections.
 * @param {Element} region
 * @param {Element} replacement */
function replaceRegion(region, replacement) {
  const focused = document.activeElement;
  const selector = focused && region.contains(focused) ? buildSelector(focused) : null;
  for (const details of region.querySelectorAll("details[open][id]:not(.popover)")) {
    replacement.querySelector(`#${CSS.escape(details.id)}`)?.setAttribute("open", "");
  }
  localizeTimes(replacement);
  region.replaceWith(replacement);
  const target = selector && (replacement.matches(selector) ? replacement : replacement.querySelector(selector));
  if (target instanceof HTMLElement) target.focus({ preventScroll: true });
}

/** Loads the current URL again, and replaces the live regions that have changed.
 * @param {boolean} isRequested Whether the user's input caused the refresh. */
async function refreshPage(isRequested) {
  refreshController.abort();
  refreshController = new AbortController();
  const { signal } = refreshController;
  try {
    const response = await fetch(location.href, { signal });
    if (response.status === 401) {
      setMessage("connection", "The token has been replaced. Run `edgetrust console` to log in again.");
      return;
    }
    if (response.status >= 500) throw new Error(response.statusText);
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    for (const region of document.querySelectorAll("[data-live]")) {
      const replacement = page.getElementById(region.id);
      if (!replacement || replacement.outerHTML === renderedRegions.get(region.id)) continue;
      if (!isRequested && isInUse(region)) continue;
      renderedRegions.set(region.id, replacement.outerHTML);
      replaceRegion(region, replacement);
    }
    setMessage("connection", "");
  } catch {
    if (!signal.aborted) setMessage("connection", "The agent does not answer, so this page is out of date.");
  }
}

/** Converts a form to a request of the control socket.
 * @param {HTMLFormElement} form */
function buildRequest(form) {
  /** @type {Record<string, unknown>} */
  const request = { command: form.dataset.command };
  for (const [name, entry] of new FormData(form)) {
    const value = String(entry);
    if (name === "devices") request[name] = [value];
    else if (name === "ids") request[name] = value.split(",").map(Number);
    else if (!NUMBER_FIELDS.has(name)) request[name] = value;
    else if (value !== "") request[name] = Number(value);
  }
  return request;
}

/** @param {HTMLFormElement} form */
async function submitAction(form) {
  if (form.ariaBusy || (form.dataset.confirm && !confirm(form.dataset.confirm))) return;
  form.ariaBusy = "true";
  try {
    const response = await fetch("/api/v1/actions", {
      method: "POST",
      headers: { "content-type": "application/json" },
      body: JSON.stringify(buildRequest(form)),
    });
    const isJson = response.headers.get("content-type") === "application/json";
    const reply = isJson ? await response.json() : { error: await response.text() };
    showToast(reply.error ?? [reply.message, ...reply.warnings].join("; "), !response.ok);
    if (response.ok) {
      closePopovers();
      await refreshPage(true);
    }
  } catch {
    showToast("The agent did not answer. Check whether the action took effect.", true);
  } finally {
    form.ariaBusy = null;
  }
}

/** @param {HTMLFormElement} form */
function applyFilters(form) {
  const url = new URL(form.action);
  for (const [name, value] of new FormData(form)) {
    if (value !== "") url.searchParams.set(name, String(value));
  }
  history.replaceState(null, "", url);
  return refreshPage(true);
}

/** @param {Node | null} [except] Keeps the popover that contains this open. */
function closePopovers(except = null) {
  for (const popover of document.querySelectorAll(".popover[open]")) {
    if (popover.contains(except)) continue;
    if (popover.contains(document.activeElement)) popover.querySelector("summary")?.focus();
    popover.removeAttribute("open");
  }
}

/** Highlights the map's lines at the node under the pointer or the focus.
 * @param {Event} event */
function highlightNode(event) {
  const node = event.target instanceof Element ? event.target.closest("[data-node]") : null;
  const name = node?.getAttribute("data-node") ?? "";
  for (const path of document.querySelectorAll("[data-nodes]")) {
    const isConnected = path.getAttribute("data-nodes")?.split(" ").includes(name) ?? false;
    path.classList.toggle("highlighted", isConnected);
    path.classList.toggle("dimmed", name !== "" && !isConnected);
  }
}

/** Moves the focus to the next or the previous device link.
 * @param {number} step */
function moveFocus(step) {
  const links = [...document.querySelectorAll("main a.name")];
  const index = document.activeElement ? links.indexOf(document.activeElement) : -1;
  const target = links[Math.max(0, index + step)];
  if (target instanceof HTMLElement) target.focus();
}

/** @param {KeyboardEvent} event */
function handleKey(event) {
  if (event.key === "Escape") closePopovers();
  const isTyping = event.target instanceof Element && event.target.matches("input, select");
  if (isTyping || event.ctrlKey || event.metaKey || event.altKey) return;
  const path = SECTION_KEYS[event.key];
  if (previousKey === "g" && path) {
    location.assign(path);
  } else if (event.key === "j" || event.key === "k") {
    moveFocus(event.key === "j" ? 1 : -1);
  } else if (event.key === "/") {
    event.preventDefault();
    const search = document.querySelector("input[type=search]");
    if (search instanceof HTMLElement) search.focus();
    else location.assign("/devices#search");
  }
  previousKey = event.key;
}

async function pollAgent() {
  if (!document.hidden) await refreshPage(false);
  setTimeout(pollAgent, REFRESH_INTERVAL_MS);
}

document.addEventListener("submit", (event) => {
  const form = event.target;
  if (!(form instanceof HTMLFormElement)) return;
  event.preventDefault();
  void (form.dataset.command ? submitAction(form) : applyFilters(form));
});
document.addEventListener("input", (event) => {
  const form = event.target instanceof Element ? event.target.closest("form.filters") : null;
  if (!(form instanceof HTMLFormElement)) return;
  clearTimeout(searchTimer);
  searchTimer = window.setTimeout(applyFilters, SEARCH_DELAY_MS, form);
});
document.addEventListener("click", (event) => closePopovers(event.target instanceof Node ? event.target : null));
document.addEventListener(
  "toggle",
  (event) => {
    const field =
      event.target instanceof Element && event.target.querySelector("[open] input:not([type=hidden]), [open] select");
    if (field instanceof HTMLElement) field.focus();
  },
  true,
);
document.addEventListener("keydown", handleKey);
document.addEventListener("pointerover", highlightNode);
document.addEventListener("focusin", highlightNode);
localizeTimes(document);
setTimeout(pollAgent, REFRESH_INTERVAL_MS);
