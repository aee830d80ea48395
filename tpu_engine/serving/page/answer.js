// An answer is streamed from the API into a plain record, which can be stored as JSON.
//
// Its `ending` is null while it is written. Then it is the API's "stop" or "length", or "stopped" by the user,
// "refused" by the server for what it asks, "failed" for a cause that may pass, or "lost" with the connection.

const REFUSALS = [400, 413];
const NOTES = {
  length: "Cut off: it reached New tokens, or the end of the model's context.",
  stopped: "Cut off: you stopped it.",
  lost: "Cut off: the connection was lost, or the page was reloaded.",
};

class ServerError extends Error {
  constructor(status, error) {
    super(error?.message ?? `The server answered with status ${status}.`);
    this.status = status;
  }
}

export function newAnswer() {
  return { reasoning: "", content: "", ending: null, error: "" };
}

/** Say what the reader should know of an answer's state. A whole answer needs no note. */
export function noteOn(answer) {
  if (answer.ending === null) return "Writing…";
  if (answer.ending === "refused") return `Refused: ${answer.error}`;
  if (answer.ending === "failed") return `Failed: ${answer.error}`;
  if (answer.ending === "stop") return answer.content ? "" : "The model's answer is empty.";
  return NOTES[answer.ending];
}

/** A writer fills one answer at a time, and calls `onChange` whenever that changes. */
export class Writer {
  #current = null;

  constructor(route, onChange) {
    // fetch refuses an address with a login in it, which the page's own may have.
    this.url = new URL(route, location.origin + location.pathname);
    this.onChange = onChange;
  }

  get isWriting() {
    return this.#current !== null;
  }

  /** Ask for an answer. One that is still being written ends where it is. */
  async write(answer, body) {
    this.stop();
    const controller = new AbortController();
    this.#current = { answer, controller };
    this.onChange();
    let ending = "lost";
    try {
      for await (const chunks of readEvents(await this.#request(body, controller.signal))) {
        if (controller.signal.aborted) break;
        for (const chunk of chunks) {
          ending = addChunk(answer, chunk) ?? ending;
        }
        this.onChange();
      }
    } catch (error) {
      if (error instanceof ServerError) {
        ending = REFUSALS.includes(error.status) ? "refused" : "failed";
        answer.error = error.message;
      }
    }
    if (!controller.signal.aborted) this.#end(ending);
  }

  stop() {
    if (!this.#current) return;
    this.#current.controller.abort();
    this.#end("stopped");
  }

  #end(ending) {
    this.#current.answer.ending = ending;
    this.#current = null;
    this.onChange();
  }

  async #request(body, signal) {
    const headers = { "Content-Type": "application/json" };
    const json = JSON.stringify({ ...body, stream: true, fit_max_tokens: true });
    const response = await fetch(this.url, { method: "POST", headers, body: json, signal });
    if (response.ok) return response;
    const refusal = await response.json().catch(() => ({})); // A proxy's refusal is not JSON.
    throw new ServerError(response.status, refusal.error);
  }
}

/** Add a chunk's text to the answer, and return its finish reason if it has one. */
function addChunk(answer, chunk) {
  if (chunk.error) throw new ServerError(500, chunk.error);
  const [choice] = chunk.choices;
  answer.reasoning += choice.delta?.reasoning_content ?? "";
  answer.content += choice.delta?.content ?? choice.text ?? "";
  return choice.finish_reason;
}

/** Yield the server-sent events that have arrived, as a list, so that a page which lags is drawn once for them all. */
async function* readEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const events = (unread + read.value).split("\n\n");
    unread = events.pop();
    const data = events.map((event) => event.slice("data: ".length));
    yield data.filter((text) => text !== "[DONE]").map((text) => JSON.parse(text));
  }
}
