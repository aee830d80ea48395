// The page's whole state is in this tab's session storage, so a reload or a lost connection loses none of it.

import { Writer, newAnswer, noteOn } from "./answer.js";
import { ExchangeView } from "./exchange.js";
import { contentOf, imageUrl, thumbnail } from "./images.js";

const STORAGE_KEY = "podtune-chat-1";
const NEAR_THE_END_PIXELS = 40;

const byId = (id) => document.getElementById(id);
const message = byId("message");
const prompt = byId("prompt");
const temperature = byId("temperature");
const newTokens = byId("new-tokens");
const conversation = byId("conversation");
const hasChat = document.body.dataset.hasChat === "true";
const takesImages = document.body.dataset.takesImages === "true";

const state = { tab: "chat", typed: {}, attached: [], exchanges: [], cleared: [], continuation: null, ...stored() };
const views = [];
const chatWriter = new Writer("v1/chat/completions", update);
const plainWriter = new Writer("v1/completions", update);

function stored() {
  try {
    return JSON.parse(sessionStorage.getItem(STORAGE_KEY));
  } catch {
    return null;
  }
}

function save() {
  try {
    sessionStorage.setItem(STORAGE_KEY, JSON.stringify(state));
    byId("unsaved").hidden = true;
  } catch {
    byId("unsaved").hidden = false; // Storage is full, or turned off.
  }
}

/** Store the state, and show it. */
function update() {
  save();
  byId("chat-tab").hidden = !hasChat;
  for (const tab of ["chat", "plain"]) {
    const isShown = tab === (hasChat ? state.tab : "plain");
    byId(tab).hidden = !isShown;
    byId(`${tab}-tab`).setAttribute("aria-selected", isShown);
  }
  showConversation();
  byId("stop-chat").disabled = !chatWriter.isWriting;
  byId("clear").disabled = !state.exchanges.length;
  byId("undo").hidden = !state.cleared.length;
  byId("stop-plain").disabled = !plainWriter.isWriting;
  byId("continue").disabled = plainWriter.isWriting;
  byId("continuation").value = state.continuation?.content ?? "";
  byId("plain-note").textContent = state.continuation ? noteOn(state.continuation) : "";
}

function showConversation() {
  const below = conversation.scrollHeight - conversation.scrollTop - conversation.clientHeight;
  if (views[0]?.exchange !== state.exchanges[0]) {
    views.length = 0;
    conversation.replaceChildren();
  }
  for (const exchange of state.exchanges.slice(views.length)) {
    views.push(new ExchangeView(exchange, retry));
    conversation.append(views.at(-1).root);
  }
  for (const view of views) view.update(view === views.at(-1));
  if (below < NEAR_THE_END_PIXELS) scrollToEnd(); // A reader who has scrolled up is left there.
}

function scrollToEnd() {
  conversation.scrollTop = conversation.scrollHeight;
}

/** Return the settings of a request, or null after the browser has shown what is wrong with one. */
function readSettings() {
  if (!(temperature.reportValidity() && newTokens.reportValidity())) return null;
  return { temperature: temperature.valueAsNumber, max_tokens: newTokens.valueAsNumber };
}

/**
 * Make the conversation's messages. Many templates refuse two turns of the user's in a row, so a question that got no
 * answer is joined to the next. A refused one is left out, or it would have every later one refused too.
 */
function toMessages(exchanges) {
  const turns = [];
  for (const { question, images = [], answer } of exchanges) {
    if (answer.ending === "refused") continue;
    if (turns.at(-1)?.role === "user") {
      turns.at(-1).text += `\n\n${question}`;
      turns.at(-1).images.push(...images);
    } else {
      turns.push({ role: "user", text: question, images: [...images] });
    }
    if (answer.content) turns.push({ role: "assistant", text: answer.content, images: [] });
  }
  return turns.map(({ role, text, images }) => ({ role, content: contentOf(text, images) }));
}

async function attach(files) {
  const unread = [];
  for (const file of files) {
    try {
      state.attached.push(await imageUrl(file));
    } catch {
      unread.push(file.name);
    }
  }
  byId("image-note").hidden = !unread.length;
  byId("image-note").textContent = `This browser cannot read ${unread.join(", ")} as an image.`;
  showAttached();
}

function showAttached() {
  save();
  const buttons = state.attached.map((url, index) => {
    const button = document.createElement("button");
    button.title = "Remove this image";
    button.append(thumbnail(url));
    button.addEventListener("click", () => {
      state.attached.splice(index, 1);
      showAttached();
    });
    return button;
  });
  byId("attached").replaceChildren(...buttons);
}

function send() {
  if (!message.value.trim() && !state.attached.length) return; // So does the second click of a double click.
  const settings = readSettings();
  if (!settings) return;
  state.exchanges.push({ question: message.value, images: state.attached, answer: newAnswer() });
  state.attached = [];
  showAttached();
  state.cleared = [];
  state.typed.message = "";
  message.value = "";
  answerLast(settings);
}

function retry() {
  const settings = readSettings();
  if (!settings) return;
  state.exchanges.at(-1).answer = newAnswer();
  answerLast(settings);
}

function answerLast(settings) {
  chatWriter.write(state.exchanges.at(-1).answer, { messages: toMessages(state.exchanges), ...settings });
  scrollToEnd();
}

function clear() {
  chatWriter.stop();
  state.cleared = state.exchanges;
  state.exchanges = [];
  update();
}

function undoClear() {
  state.exchanges = state.cleared;
  state.cleared = [];
  update();
}

function continuePrompt() {
  const settings = prompt.value ? readSettings() : null;
  if (!settings) return;
  state.continuation = newAnswer();
  plainWriter.write(state.continuation, { prompt: prompt.value, ...settings });
}

for (const field of [message, prompt, temperature, newTokens]) {
  field.value = state.typed[field.id] ?? field.value;
  field.addEventListener("input", () => {
    state.typed[field.id] = field.value;
    save();
  });
}
for (const tab of ["chat", "plain"]) {
  byId(`${tab}-tab`).addEventListener("click", () => {
    state.tab = tab;
    update();
  });
}
message.addEventListener("keydown", (event) => {
  const choosesCharacter = event.isComposing || event.keyCode === 229; // Safari has only the second sign.
  if (event.key === "Enter" && !event.shiftKey && !choosesCharacter) {
    event.preventDefault();
    send();
  }
});
if (takesImages) {
  const chooser = byId("image-files");
  byId("attach").hidden = false;
  byId("attach").addEventListener("click", () => chooser.click());
  chooser.addEventListener("change", async () => {
    await attach([...chooser.files]);
    chooser.value = "";
  });
  message.addEventListener("paste", (event) => attach([...event.clipboardData.files]));
  showAttached();
}
byId("send").addEventListener("click", send);
byId("stop-chat").addEventListener("click", () => chatWriter.stop());
byId("clear").addEventListener("click", clear);
byId("undo").addEventListener("click", undoClear);
byId("continue").addEventListener("click", continuePrompt);
byId("stop-plain").addEventListener("click", () => plainWriter.stop());

// An answer that was being written when the page last went will not go on.
for (const answer of [...state.exchanges.map((exchange) => exchange.answer), state.continuation]) {
  if (answer) answer.ending ??= "lost";
}
update();
