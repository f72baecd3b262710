// Every change is an API call. A form gives the endpoint in data-api ("POST /api/..."), and its fields become the JSON body.
"use strict";

const csrfToken = document.querySelector("meta[name=csrf-token]").content;

function showMessage(text) {
  const banner = document.getElementById("message");
  banner.textContent = text;
  banner.hidden = !text;
}

async function callApi(form, submitter) {
  const [method, path] = (submitter?.dataset.api ?? form.dataset.api).split(" ");
  const fields = Object.fromEntries(new FormData(form, submitter));
  const file = Object.values(fields).find((value) => value instanceof File);
  const hasBody = method !== "DELETE" && Object.keys(fields).length > 0;
  const buttons = [...form.querySelectorAll("button")];
  showMessage("");
  buttons.forEach((button) => (button.disabled = true));
  try {
    const response = await fetch(path, {
      method,
      headers: { "X-CSRF-Token": csrfToken, "Content-Type": file ? "application/octet-stream" : "application/json" },
      body: file ?? (hasBody ? JSON.stringify(fields) : null),
    });
    if (!response.ok) showMessage((await response.json()).detail);
    else if (form.dataset.then) location.assign(form.dataset.then);
    else {
      form.classList.remove("edited");
      htmx.trigger(document.body, "changed");
    }
  } catch {
    showMessage("The node does not respond. The change may not have been saved.");
  } finally {
    buttons.forEach((button) => (button.disabled = false));
    if (file) form.reset();
  }
}

document.addEventListener("submit", (event) => {
  const form = event.target;
  if (!form.dataset.api) return;
  event.preventDefault();
  if (!form.dataset.confirm || confirm(form.dataset.confirm)) callApi(form, event.submitter);
});

document.addEventListener("input", ({ target }) => target.form?.dataset.api && target.form.classList.add("edited"));
document.addEventListener("change", ({ target }) => "submits" in target.dataset && target.form.requestSubmit());

document.addEventListener("click", async ({ target }) => {
  if (target.id === "message") showMessage("");
  if (target.dataset.copy) {
    await navigator.clipboard.writeText(document.getElementById(target.dataset.copy).textContent);
    target.textContent = "Copied";
  }
  const row = target.closest("tr[data-href]");
  if (row && !target.closest("a, button") && !getSelection().toString()) location.assign(row.dataset.href);
});

// A polling element sends the digest of its content, and keeps unsaved input when it is replaced.
document.addEventListener("htmx:configRequest", (event) => {
  const { digest } = event.target.dataset;
  if (digest) event.detail.headers["X-Shown"] = digest;
});

let editedFields = [];
document.addEventListener("htmx:beforeSwap", ({ detail }) => {
  const fields = [...detail.target.querySelectorAll(".edited:not([data-upload]) :is(input, select)")];
  editedFields = fields.map((field) => ({ field, hasFocus: field === document.activeElement }));
});
document.addEventListener("htmx:afterSwap", () => {
  for (const { field, hasFocus } of editedFields.splice(0)) {
    const form = document.querySelector(`form[data-api="${CSS.escape(field.form.dataset.api)}"]`);
    if (!form) continue;
    form.classList.add("edited");
    form.elements[field.name].value = field.value;
    if (hasFocus) form.elements[field.name].focus();
  }
});

// Keep the search term, which can be a patient's name, out of the browser history.
document.addEventListener("htmx:beforeHistoryUpdate", ({ detail: { history } }) => {
  const url = new URL(history.path, location);
  url.searchParams.delete("search");
  history.path = url.pathname + url.search;
});

// Reload if the response lacks the target element: an exam uses another template once it gains or loses its result.
document.addEventListener("htmx:beforeSwap", (event) => {
  const { xhr, target } = event.detail;
  if (xhr.status === 200 && !xhr.response.includes(`id="${target.id}"`)) {
    event.preventDefault();
    location.reload();
  }
});
document.addEventListener("htmx:sendError", () => showMessage("The node does not respond, so this page may be out of date."));
document.addEventListener("htmx:afterOnLoad", () => {
  if (document.getElementById("message").textContent.endsWith("out of date.")) showMessage("");
});
