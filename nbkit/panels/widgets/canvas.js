// Carries the requests of the painting script over the widget's comm.

function render({ model, el }) {
  const waiting = new Map(); // Every view of the widget gets every reply.
  const ask = (request) =>
    new Promise((resolve) => {
      const id = newId();
      waiting.set(id, resolve);
      model.send({ id, request });
    });
  const receive = ({ id, reply }) => {
    waiting.get(id)?.(reply);
    waiting.delete(id);
  };
  el.classList.add("nbkit-canvas");
  el.style.setProperty("--nbkit-paint-height", `${model.get("height")}px`);
  model.on("msg:custom", receive);
  const { poke, dispose } = mount(el, ask, { idleMs: null });
  model.on("change:revision", poke);

  return () => {
    dispose();
    model.off("msg:custom", receive);
    model.off("change:revision", poke);
  };
}
