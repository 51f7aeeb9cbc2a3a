// The sample itself: a photo that zooms, a text, or a row of features.

import {byId, element} from "./dom.js";

const ZOOM = 3;
const viewer = byId("viewer");

// Resolves once it can be shown at once, so that a question never stands beside the previous photo.
export async function loadSample(sample) {
  const photos = await Promise.all(sample.images.map((image) => loadPhoto(sample, image)));
  const pair = ([name, value]) => element("div", {}, element("dt", {}, name), element("dd", {}, value));
  return [
    photos.length && element("div", {class: "photos"}, ...photos),
    sample.text && element("blockquote", {}, sample.text),
    sample.is_cut && element("p", {}, "This text is too long for the model, which reads only its start."),
    sample.features.length && element("dl", {}, ...sample.features.map(pair)),
  ].filter(Boolean);
}

async function loadPhoto(sample, {place, name, is_present}) {
  if (!is_present) return element("p", {}, `This case has no ${name}.`);
  const photo = element("img", {src: `api/picture/${sample.key}/${place}`, alt: name || sample.name, click: toggleZoom});
  try {
    await photo.decode();
    return photo;
  } catch {
    return element("p", {}, "The image can't be loaded. Reload the page, or go on to the next.");
  }
}

export function showSample(sample, content) {
  byId("sample-name").textContent = sample.name;
  byId("zoom").hidden = !sample.images.length;
  viewer.replaceChildren(...content);
  setZoom(false);
  showMap();
}

// Put a concept's maps in the photo's place, under a caption. Without a caption, show the photo again.
export function showMap(caption = "", pictures = []) {
  byId("map-bar").hidden = !caption;
  byId("map-caption").textContent = caption;
  byId("maps").replaceChildren(...pictures.map((src) => element("img", {src, alt: caption})));
  byId("maps").hidden = !pictures.length;
  viewer.hidden = Boolean(pictures.length);
}

// A click zooms in on its own spot, and the key or the button on the middle.
export function toggleZoom(event) {
  const box = viewer.getBoundingClientRect();
  const isClick = event?.target.tagName === "IMG";
  const x = isClick ? event.clientX - box.left : box.width / 2;
  const y = isClick ? event.clientY - box.top : box.height / 2;
  setZoom(!viewer.classList.contains("zoomed"));
  viewer.scrollTo(x * (ZOOM - 1), y * (ZOOM - 1));
}

function setZoom(isZoomed) {
  viewer.classList.toggle("zoomed", isZoomed);
  byId("zoom").setAttribute("aria-pressed", isZoomed);
}

viewer.style.setProperty("--zoom", ZOOM);
byId("close-map").addEventListener("click", () => showMap());
byId("zoom").addEventListener("click", toggleZoom);
