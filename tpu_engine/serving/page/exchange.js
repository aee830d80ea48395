// An exchange is a question and its answer. All text is put on the page as text, and never as markup.

import { noteOn } from "./answer.js";
import { thumbnail } from "./images.js";

const OPENING_FENCE = /^( *)(`{3,}(?!.*`)|~{3,})([^\n]*)$/;
const COPIED_MILLISECONDS = 1500;

/** This view is updated in place, so an open fold, a selection and a click all survive the next token. */
export class ExchangeView {
  #parts = [];

  constructor(exchange, onRetry) {
    this.exchange = exchange;
    const question = element("div", "question text", exchange.question);
    question.dataset.testid = "user";
    question.hidden = !exchange.question;
    const images = element("div", "images", ...(exchange.images ?? []).map(thumbnail));
    const copyQuestion = copyButton("Copy", "Copy message", () => exchange.question);
    copyQuestion.classList.add("copy-question");
    this.reasoning = element("div", "text");
    this.fold = element("details", "", element("summary", "", "Reasoning"), this.reasoning);
    this.content = element("div");
    this.content.dataset.testid = "bot";
    this.note = element("p", "note");
    this.copy = copyButton("Copy", "Copy answer", () => exchange.answer.content);
    this.retry = element("button", "small", "Retry");
    this.retry.addEventListener("click", onRetry);
    const buttons = element("div", "buttons", this.copy, this.retry);
    const asked = [images, question, copyQuestion];
    this.root = element("article", "exchange", ...asked, this.fold, this.content, this.note, buttons);
  }

  update(isLast) {
    const { answer } = this.exchange;
    const note = noteOn(answer);
    this.root.classList.toggle("writing", answer.ending === null);
    this.fold.hidden = !answer.reasoning;
    setText(this.reasoning, answer.reasoning);
    this.#showParts(splitAtFences(answer.content));
    this.note.hidden = !note;
    setText(this.note, note);
    this.copy.hidden = !answer.content;
    this.retry.hidden = !(isLast && answer.ending && note);
  }

  #showParts(parts) {
    const changed = this.#parts.findIndex((view, index) => view.isCode !== parts[index]?.isCode);
    if (changed >= 0) {
      for (const view of this.#parts.splice(changed)) view.root.remove();
    }
    for (const [index, part] of parts.entries()) {
      if (index === this.#parts.length) {
        this.#parts.push(part.isCode ? codeView() : proseView());
        this.content.append(this.#parts[index].root);
      }
      this.#parts[index].show(part);
    }
  }
}

function proseView() {
  const root = element("div", "text");
  return { isCode: false, root, show: (part) => setText(root, part.lines.join("\n")) };
}

function codeView() {
  const language = element("span");
  const code = element("code");
  const caption = element("figcaption", "", language, copyButton("Copy code", "Copy code", () => code.textContent));
  const root = element("figure", "", caption, element("pre", "", code));

  function show(part) {
    setText(language, part.language);
    setText(code, part.lines.join("\n"));
  }

  return { isCode: true, root, show };
}

/** Split a text into prose and Markdown's fenced code. As in Markdown, code loses only its fence's own indentation. */
function splitAtFences(text) {
  const parts = [];
  let fence = null;
  for (const line of text ? text.split("\n") : []) {
    const opening = fence ? null : OPENING_FENCE.exec(line);
    if (opening) {
      const [, indent, marks, language] = opening;
      fence = { indent: indent.length, marks };
      parts.push({ isCode: true, language: language.trim(), lines: [] });
    } else if (fence && closes(fence, line)) {
      fence = null;
    } else if (fence) {
      parts.at(-1).lines.push(line.slice(Math.min(fence.indent, indentOf(line))));
    } else if (parts.at(-1)?.isCode === false) {
      parts.at(-1).lines.push(line);
    } else {
      parts.push({ isCode: false, lines: [line] });
    }
  }
  return parts;
}

/** A fence that is indented further, as in a docstring, is part of the code. */
function closes(fence, line) {
  const marks = line.trim();
  const isFence = marks.length >= fence.marks.length && marks === fence.marks[0].repeat(marks.length);
  return isFence && !line.startsWith("\t") && indentOf(line) < fence.indent + 4;
}

function indentOf(line) {
  return /^ */.exec(line)[0].length;
}

function copyButton(label, name, getText) {
  const button = element("button", "small", label);
  button.setAttribute("aria-label", name);
  button.addEventListener("click", async () => {
    button.textContent = (await copy(getText())) ? "Copied" : "Not copied";
    setTimeout(() => (button.textContent = label), COPIED_MILLISECONDS);
  });
  return button;
}

/** Put text on the clipboard, and say whether that worked. Off localhost and HTTPS only the older way exists. */
async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    const box = element("textarea");
    box.value = text;
    document.body.append(box);
    box.select();
    const isCopied = document.execCommand("copy");
    box.remove();
    return isCopied;
  }
}

function element(tag, className = "", ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

/** Text that only grew is appended, which leaves a selection in it alone. */
function setText(holder, text) {
  const node = holder.firstChild;
  if (node && text.startsWith(node.data)) {
    node.appendData(text.slice(node.length));
  } else {
    holder.textContent = text;
  }
}
