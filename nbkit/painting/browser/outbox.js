// Delivers strokes, undos and redos once each and in order. An edit stays here, and in the
// browser's storage, until Python has confirmed it. Python knows an edit that comes again by its id.

const FIRST_RETRY_MS = 2000;
const LAST_RETRY_MS = 30000;
const MOST_AT_ONCE = 40; // Jupyter's server drops a message of over 10 MiB.

const newId = () => crypto.getRandomValues(new Uint32Array(3)).join("-");

// Storage may be full or forbidden. The edits are then kept for as long as the page is.
function withStorage(use) {
  try {
    return use(localStorage);
  } catch {
    return undefined;
  }
}

class Outbox {
  edits = []; // Those that are `done` stay until the labels that are shown hold them.
  wait = FIRST_RETRY_MS;

  // `key` names the run. `send` takes a request and gives a promise of the reply, or of nothing.
  constructor(key, send) {
    Object.assign(this, { key, send, prefix: `nbkit-edit ${key} ` });
    const read = (storage) =>
      Object.keys(storage)
        .filter((name) => name.startsWith(this.prefix))
        .map((name) => JSON.parse(storage.getItem(name)));
    this.edits = (withStorage(read) ?? []).sort((a, b) => a.time - b.time);
    this.retry();
  }

  get waiting() {
    return this.edits.filter((edit) => !edit.done);
  }

  add(content) {
    const time = Math.max(Date.now(), (this.edits.at(-1)?.time ?? 0) + 1);
    const [edit, after] = [{ ...content, id: newId(), time }, this.waiting.at(-1)?.id];
    this.edits.push(edit);
    withStorage((storage) => storage.setItem(this.prefix + edit.id, JSON.stringify(edit)));
    this.deliver([edit], after);
  }

  // Python takes none of the edits unless it has had the one that they come `after`.
  async deliver(edits, after) {
    this.timer ??= setTimeout(() => this.retry(), this.wait);
    const done = (await this.send({ key: this.key, edits, after }))?.done ?? [];
    for (const edit of this.edits.filter(({ id }) => done.includes(id))) {
      edit.done = true;
      withStorage((storage) => storage.removeItem(this.prefix + edit.id));
    }
    if (this.waiting.length) return;
    this.stop();
    this.wait = FIRST_RETRY_MS;
  }

  retry() {
    this.stop();
    if (!this.waiting.length) return;
    this.wait = Math.min(1.5 * this.wait, LAST_RETRY_MS);
    this.deliver(this.waiting.slice(0, MOST_AT_ONCE));
  }

  stop() {
    clearTimeout(this.timer);
    this.timer = null;
  }

  // Removes the confirmed edits and returns them.
  takeDone() {
    const done = this.edits.filter((edit) => edit.done);
    this.edits = this.waiting;
    return done;
  }
}

// The strokes that are left of some edits, once their undos and redos are carried out.
function strokesOf(edits) {
  const [kept, undone] = [[], []];
  for (const edit of edits) {
    if (edit.kind === "undo") undone.push(kept.pop());
    else if (edit.kind === "redo") kept.push(undone.pop());
    else {
      kept.push(edit);
      undone.length = 0;
    }
  }
  return kept.filter(Boolean);
}
