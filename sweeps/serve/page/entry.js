// Giving the page a sample of one's own: a file that is chosen, dropped or pasted, a text, or a form of features.

import {byId, element} from "./dom.js";
import {ask} from "./server.js";

const form = byId("entry");

// `open` is given a function that fetches the sample's case.
export function buildEntry(setup, open) {
  const views = setup.inputs.filter(({reads}) => reads === "images").map(({name}) => name);
  const files = views.map(() => element("input", {type: "file"}));
  const text = setup.inputs.some(({reads}) => reads === "text") && element("textarea", {rows: 5, maxlength: 20000});
  const [fields, cells] = featureFields(setup);
  const isOneImage = setup.inputs.length === 1 && views.length === 1;

  const submit = () => open(async () => {
    const images = {};
    for (const [place, input] of files.entries()) {
      if (input.files[0]) images[views[place]] = await upload(input.files[0], setup.megabytes);
    }
    return ask("sample", {images, text: text?.value, cells: cells()});
  }).then(() => isOneImage && form.reset()); // So that the same file can be chosen again.

  // A dropped or pasted file goes to the first view that has none.
  const receive = (transfer) => {
    if (!transfer.files.length || !files.length) return;
    (files.find((input) => !input.files.length) ?? files[0]).files = transfer.files;
    if (isOneImage) submit();
  };
  document.addEventListener("drop", (event) => receive(event.dataTransfer));
  document.addEventListener("paste", (event) => receive(event.clipboardData));
  form.addEventListener("change", () => isOneImage && submit());
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    submit();
  });
  form.append(...[
    element("h2", {}, views.length ? "Drop or paste an image anywhere" : "Give the model a sample"),
    ...files.map((input, place) => element("label", {}, views[place] || "Or choose a file", input)),
    text && element("label", {}, "A text", text),
    setup.fields.length && element("p", {}, "Fill in the fields, or paste a row from a spreadsheet."),
    fields,
    !isOneImage && element("button", {class: "primary"}, "Predict"),
    element("p", {}, "Nothing that you give here is saved."),
  ].filter(Boolean));
}

function upload(file, megabytes) {
  if (file.size > megabytes * 2 ** 20) throw new Error(`${file.name} is over the limit of ${megabytes} MB.`);
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve({name: file.name, content: reader.result.split(",")[1] ?? ""});
    reader.onerror = () => reject(new Error(`${file.name} can't be read.`));
    reader.readAsDataURL(file);
  });
}

function featureFields(setup) {
  const inputs = setup.fields.map(({choices}) => {
    if (!choices.length) return element("input", {inputmode: "decimal", autocomplete: "off"});
    return element("select", {}, ...["", ...choices].map((choice) => element("option", {}, choice)));
  });
  // A row that is copied from a spreadsheet fills the fields from this one on.
  const paste = (event) => {
    const cells = event.clipboardData.getData("text").replace(/[\r\n]+$/, "").split(/\t|;|, /);
    if (cells.length < 2) return;
    event.preventDefault();
    const following = inputs.slice(inputs.indexOf(event.target));
    cells.slice(0, following.length).forEach((cell, place) => (following[place].value = cell.trim()));
  };
  const labels = setup.fields.map(({label}, place) => element("label", {}, label, inputs[place]));
  const cells = () => Object.fromEntries(setup.fields.map(({column}, place) => [column, inputs[place].value]));
  return [labels.length && element("div", {class: "fields", paste}, ...labels), cells];
}
