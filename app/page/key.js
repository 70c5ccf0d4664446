// The API key, which lasts as long as the browser's tab.

import { byId } from "./dom.js";

const NAME = "whelp-api-key";
let key = null;
let question = null;

try {
  key = sessionStorage.getItem(NAME);
} catch {
  // Where storage is forbidden, the key lasts as long as the page.
}

export const authorization = () => (key ? { Authorization: `Bearer ${key}` } : {});

function remember(given) {
  key = given;
  try {
    sessionStorage.setItem(NAME, key);
  } catch {
    // As above.
  }
}

/** Resolves once the user has given a key. Requests that are refused together share one question. */
export function askForKey() {
  question ??= new Promise((resolve, reject) => {
    const dialog = byId("key-dialog");
    const form = dialog.querySelector("form");
    byId("key-note").textContent = key ? "That key was refused. Try another." : "Give the one from its --api-key.";
    form.reset();
    form.onsubmit = (event) => {
      event.preventDefault();
      remember(form.elements.key.value);
      dialog.close("given");
    };
    dialog.returnValue = "";
    dialog.onclose = () => {
      question = null;
      if (dialog.returnValue) resolve();
      else reject(new Error("This server wants an API key. Reload the page to give it."));
    };
    dialog.showModal();
  });
  return question;
}
