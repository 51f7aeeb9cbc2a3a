// Sorting, filtering, unfolding and copying. The page reads without them.
function sortBy(heading) {
  const body = heading.closest("table").tBodies[0];
  const sign = heading.ariaSort === "ascending" ? -1 : 1;
  for (const other of heading.parentElement.cells) other.ariaSort = null;
  heading.ariaSort = sign > 0 ? "ascending" : "descending";
  const compare = (first, second) => {
    const [a, b] = [first.cells[heading.cellIndex], second.cells[heading.cellIndex]];
    if (a.dataset.n && b.dataset.n) return sign * (a.dataset.n - b.dataset.n);
    if (a.dataset.n || b.dataset.n) return a.dataset.n ? -1 : 1; // A cell without a number comes last.
    return sign * a.textContent.localeCompare(b.textContent, undefined, { numeric: true });
  };
  body.append(...[...body.rows].sort(compare));
}

function filterBy(input) {
  const line = input.closest(".filter");
  const rows = [...line.nextElementSibling.querySelector("tbody").rows];
  const words = input.value.toLowerCase().split(/\s+/);
  for (const row of rows) {
    const text = [...row.cells].map((cell) => cell.textContent).join(" ").toLowerCase();
    row.hidden = !words.every((word) => text.includes(word));
  }
  line.parentElement.classList.toggle("filtered", input.value.trim() !== "");
  line.querySelector("output").value = `${rows.filter((row) => !row.hidden).length} of ${rows.length} rows`;
}

function unfold(id) {
  const chapter = document.getElementById(decodeURIComponent(id))?.closest("details");
  if (chapter) chapter.open = true;
}

function showRuns(cell) {
  const popover = document.getElementById("run-ids");
  const buttons = cell.dataset.runs.split(" ").map((id) => {
    return Object.assign(document.createElement("button"), { type: "button", className: "copy", textContent: id });
  });
  popover.lastElementChild.replaceChildren(...buttons);
  popover.showPopover();
  buttons[0].focus();
}

async function copy(button) {
  getSelection().selectAllChildren(button); // Where the clipboard is closed to a page, the reader's own copy works.
  await navigator.clipboard?.writeText(button.textContent).then(() => button.classList.add("copied"), () => {});
}

// The open chapters and the place on the page are kept in the browser's history, for Back and Reload.
const chapters = [...document.querySelectorAll("details")];
const remembered = history.state;
if (remembered) {
  chapters.forEach((chapter, place) => (chapter.open = remembered.open[place]));
  scrollTo(0, remembered.top);
}
for (const event of ["toggle", "scrollend"]) {
  const remember = () => history.replaceState({ open: chapters.map((chapter) => chapter.open), top: scrollY }, "");
  addEventListener(event, remember, true);
}

addEventListener("click", ({ target }) => {
  if (target.matches("th button")) sortBy(target.parentElement);
  if (target.matches("nav a")) unfold(target.hash.slice(1));
  if (target.matches(".copy")) copy(target);
  if (target.closest("[data-runs]")) showRuns(target.closest("[data-runs]"));
});
addEventListener("input", ({ target }) => filterBy(target));
addEventListener("beforeprint", () => chapters.forEach((chapter) => (chapter.open = true)));
unfold(location.hash.slice(1));
