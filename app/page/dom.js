// Building and driving elements. Strings always become text nodes, so no text is ever read as markup.

export const byId = (id) => document.getElementById(id);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

export const element = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);

export const svgElement = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const clamp = (value, least, most) => Math.min(Math.max(value, least), most);

/** Where a key moves a cursor along `count` items, or undefined if the key is for something else. */
export function movedBy(event, index, count) {
  if (event.altKey || event.ctrlKey || event.metaKey) return undefined;
  const target = { ArrowLeft: index - 1, ArrowRight: index + 1, Home: 0, End: count - 1 }[event.key];
  if (target === undefined || count === 0) return undefined;
  event.preventDefault();
  return clamp(target, 0, count - 1);
}

/** Ctrl+Enter or ⌘+Enter in a text area submits its form, and so does Enter alone while `isChat()`. */
export function submitByKey(textarea, isChat = () => false) {
  textarea.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.isComposing || event.shiftKey) return;
    if (!event.ctrlKey && !event.metaKey && !isChat()) return;
    event.preventDefault();
    textarea.form.requestSubmit();
  });
}

/** Shows what went wrong; with no error, takes the last message away. */
export function report(error) {
  if (error?.name !== "AbortError") byId("problem").textContent = error?.message ?? "";
}
