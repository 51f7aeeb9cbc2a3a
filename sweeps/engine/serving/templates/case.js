// Gradio runs this once, with the panel as `element`. Each action goes to the server as one event.
const conceptOf = (control) => control.closest("[data-concept]")?.dataset.concept ?? null;

element.addEventListener("click", ({ target }) => {
  if (!target.matches("button")) return;
  const { step, value } = target.dataset;
  trigger("submit", step ? { step: Number(step) } : { concept: conceptOf(target), value: value ?? null });
});
element.addEventListener("change", ({ target }) => {
  trigger("submit", { concept: conceptOf(target), value: target.value || null });
});
