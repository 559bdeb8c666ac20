// Keeps a `Painting` in touch with Python while somebody can see it, and says when that fails.

const POLL_MS = { pictures: 50, learning: 200, failed: 1000 };
const LATE_MS = 2000; // After so long without an answer, the panel says so.
const LOST_MS = 15000;

// Shows the panel in an element. `ask` takes a request and gives a promise of `Painter.answer`'s
// reply. With nothing going on it is asked every `idleMs`, or if that is null only after `poke`.
// `server` is what messages call the other end.
export function mount(parent, ask, { idleMs = 1000, server = "Python" } = {}) {
  const alert = element("div", { className: "nbkit-paint-alert", role: "alert" });
  const root = element("div", { className: "nbkit-paint" }, alert);
  const client = newId();
  let [painting, listening, timer] = [null, null, null];
  let [askedAt, isPoked, isInView, isOver] = [null, false, false, false];
  let problem = "";
  parent.append(root);

  async function send(request) {
    try {
      return await ask({ ...request, client });
    } catch (error) {
      return { problem: `There is no connection to ${server}. ${error?.message ?? ""}` };
    }
  }

  function close() {
    painting?.finish();
    painting?.outbox.stop();
    listening?.abort();
  }

  function open(reply) {
    close();
    const isLeft = painting?.outbox.waiting.length;
    listening = new AbortController();
    painting = new Painting(root, { send, poke, alert }, reply);
    if (isLeft) painting.note = "Your last strokes did not arrive before the run was replaced.";
    painting.stage.resize();
    followPointers(painting, painting.surface, listening.signal);
    followKeys(painting, root, listening.signal);
  }

  async function poll() {
    clearTimeout(timer);
    if (isOver || (painting && (!isInView || document.hidden))) return;
    const began = (askedAt = performance.now());
    isPoked = false;
    const reply = await send({ key: painting?.setup.key, ...painting?.request() });
    if (isOver || askedAt !== began) return;
    try {
      if (reply.setup) open(reply);
      else if (reply.status) await painting.take(reply);
      problem = reply.problem ?? "";
    } catch (error) {
      problem = `${error}`;
    }
    askedAt = null;
    const wait = isPoked ? 0 : reply.status ? (POLL_MS[reply.awaited] ?? idleMs) : POLL_MS.failed;
    if (wait !== null) timer = setTimeout(poll, wait);
    report();
  }

  function poke() {
    isPoked = true;
    if (askedAt === null) poll();
  }

  function report() {
    const waiting = painting?.outbox.waiting ?? [];
    const isStuck = waiting.length && Date.now() - waiting[0].time > LATE_MS;
    const isLate = askedAt !== null && performance.now() - askedAt > LATE_MS;
    const reason = (waiting.length && painting.undelivered) || problem;
    const count = waiting.length > 1 ? `${waiting.length} changes have` : "1 change has";
    const text = [
      isStuck && `${count} not reached the run yet. This browser keeps trying.`,
      reason ||
        ((isStuck || isLate) && `Waiting for ${server}, which may be busy with other work.`),
    ]
      .filter(Boolean)
      .join(" ");
    if (alert.textContent !== text) alert.textContent = text;
  }

  // A move to another screen has no event, and neither has an answer that is lost.
  const watch = () => {
    if (painting?.stage.resize()) painting.move(() => painting.drawTiles());
    if (askedAt !== null && performance.now() - askedAt > LOST_MS) poll();
    report();
  };
  const watchdog = setInterval(watch, 250);
  const size = new ResizeObserver(watch);
  const sight = new IntersectionObserver((entries) => {
    isInView = entries.at(-1).isIntersecting;
    poke();
  });
  size.observe(root);
  sight.observe(root);
  document.addEventListener("visibilitychange", poke);
  poke();

  function dispose() {
    isOver = true;
    close();
    clearInterval(watchdog);
    size.disconnect();
    sight.disconnect();
    document.removeEventListener("visibilitychange", poke);
    root.remove();
  }

  return { poke, dispose };
}
