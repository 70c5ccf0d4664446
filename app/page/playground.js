// Completions and chats, streamed through the server's OpenAI routes.

import { events } from "./api.js";
import { byId, element, report, submitByKey } from "./dom.js";
import { compact, counted } from "./format.js";

const NUMBERS = ["max_tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed"];
const ESCAPES = { n: "\n", t: "\t", "\\": "\\" };

const form = byId("playground");
const [prompt, completion, conversation] = ["prompt", "completion", "conversation"].map(byId);
const isChat = () => form.elements.mode.value === "chat";

let modelName = "";
let messages = [];
let otherDraft = "";
/** The AbortController of the generation under way. */
let running = null;

function sampling() {
  const given = NUMBERS.map((name) => form.elements[name]).filter((input) => input.value !== "");
  const stop = form.elements.stop.value.replace(/\\([nt\\])/g, (_, letter) => ESCAPES[letter]);
  return {
    seed: Math.floor(Math.random() * 2 ** 31),
    ...Object.fromEntries(given.map((input) => [input.name, input.valueAsNumber])),
    ...(stop && { stop }),
  };
}

const textSoFar = () => (isChat() ? messages.map(({ content }) => content).join("\n\n") : completion.textContent);

function refresh() {
  const chat = isChat();
  byId("generate").textContent = running ? "Stop" : chat ? "Send" : "Generate";
  byId("prompt-label").textContent = chat ? "Message" : "Prompt";
  byId("modes").disabled = running !== null;
  byId("clear").disabled = byId("look-inside").disabled = running !== null || textSoFar() === "";
  conversation.hidden = byId("system").hidden = !chat;
  completion.hidden = chat;
  prompt.required = chat && !running;
  form.noValidate = running !== null;
}

/** Keeps the buttons in sight as a chat grows above them, unless the user has scrolled away. */
function appendInSight(target, text) {
  const follows = isChat() && byId("generate").getBoundingClientRect().bottom <= innerHeight + 1;
  target.append(text);
  if (follows) byId("generate").scrollIntoView({ block: "nearest" });
}

/** Appends the model's text to `target` as it comes, until it ends, fails or is stopped. */
async function stream(path, body, target) {
  const speed = byId("speed");
  const start = performance.now();
  const options = { model: modelName, stream: true, stream_options: { include_usage: true }, ...sampling() };
  running = new AbortController();
  refresh();
  report();
  speed.textContent = "";
  // A screen reader waits for the whole text.
  speed.ariaBusy = target.ariaBusy = "true";
  target.classList.add("writing");
  try {
    // Until the server gives its count, an event with text stands for a token.
    let tokens = 0;
    let ending = "";
    for await (const { choices, usage } of events(path, { ...options, ...body }, running.signal)) {
      const text = choices[0]?.text ?? choices[0]?.delta?.content;
      if (text) appendInSight(target, text);
      tokens = usage?.completion_tokens ?? tokens + (text ? 1 : 0);
      if (choices[0]?.finish_reason === "length" && isChat()) ending = " · cut short";
      const tokensPerSecond = (1000 * tokens) / (performance.now() - start);
      speed.textContent = `${counted(tokens, "token")} · ${compact(tokensPerSecond)} tokens/s${ending}`;
    }
  } catch (error) {
    report(error);
  }
  target.classList.remove("writing");
  speed.ariaBusy = target.ariaBusy = "false";
  running = null;
}

async function complete() {
  const continuation = element("span", { class: "written" });
  completion.replaceChildren(element("span", { class: "given" }, prompt.value), continuation);
  await stream("v1/completions", { prompt: prompt.value }, continuation);
}

async function chat() {
  const question = { role: "user", content: prompt.value };
  const system = form.elements.system.value ? [{ role: "system", content: form.elements.system.value }] : [];
  const turn = (role, name, text) =>
    element("article", { class: `prose ${role}`, dir: "auto", "aria-label": name }, text);
  const [asked, answer] = [turn("user", "You", question.content), turn("assistant", "The model", "")];
  appendInSight(conversation, asked);
  appendInSight(conversation, answer);
  prompt.value = "";
  await stream("v1/chat/completions", { messages: [...system, ...messages, question] }, answer);
  if (answer.textContent !== "") {
    messages.push(question, { role: "assistant", content: answer.textContent });
    return;
  }
  // With no answer the turn did not happen, and the user gets the message back.
  asked.remove();
  answer.remove();
  prompt.value ||= question.content;
}

function clear() {
  if (isChat()) messages = [];
  (isChat() ? conversation : completion).replaceChildren();
  byId("speed").textContent = "";
  refresh();
  prompt.focus();
}

/** `lookInside` takes a text to the other views. */
export function setUpPlayground(name, model, lookInside) {
  modelName = name;
  for (const [setting, value] of Object.entries(model.sampling)) {
    form.elements[setting].defaultValue = form.elements[setting].placeholder = value;
  }
  byId("modes").hidden = !model.can_chat;
  byId("modes").onchange = () => {
    [prompt.value, otherDraft] = [otherDraft, prompt.value];
    refresh();
  };
  byId("clear").onclick = clear;
  byId("look-inside").onclick = () => lookInside(textSoFar());
  form.onsubmit = async (event) => {
    event.preventDefault();
    if (running) {
      if (event.submitter) running.abort();
      return;
    }
    await (isChat() ? chat() : complete());
    refresh();
  };
  document.addEventListener("keydown", (event) => {
    if (event.key === "Escape") running?.abort();
  });
  submitByKey(prompt, isChat);
  refresh();
}
