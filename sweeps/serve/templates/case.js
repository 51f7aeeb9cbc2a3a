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

// Gradio's button drops a file that is over the server's limit, and says nothing.
const refuseLargeFile = ({ target }) => {
  const [file] = target.files ?? [];
  if (file?.size > props.most_megabytes * 2 ** 20) {
    element.querySelector(".message").textContent = `${file.name} is over the limit of ${props.most_megabytes} MB.`;
  }
};
document.addEventListener("change", refuseLargeFile, { capture: true });
