// Builds the cards of a gallery. Text from the data set is only ever assigned to `textContent`.

const getElement = (id) => document.getElementById(id);
const { rows, images, columns, queriedColumns, meanings, storageKey } = JSON.parse(
  getElement("contents").textContent,
);
const [grid, viewer] = ["cards", "viewer"].map(getElement);
const DECISION_KEYS = { k: "keep", d: "drop", u: "" };
const FORMULA_PREFIX = /^[=+\-@\t\r]/; // a spreadsheet would evaluate such a cell

let marks = rows.map((row) => row.decision);
let savedMarks = marks.join();
let shownIndices = [];
let currentIndex = null;

function createElement(tag, className, text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

function getValue(row, name) {
  return Object.hasOwn(row.values, name) ? row.values[name] : undefined;
}

function formatValue(value) {
  return typeof value === "number" && !Number.isInteger(value) ? +value.toPrecision(4) : value;
}

function createSample(sample, missingText, title = "") {
  const figure = createElement("figure", "");
  const caption = createElement("p", sample.caption ? "caption" : "muted", sample.caption || "No caption");
  caption.dir = "auto";
  figure.append(
    sample.image === null
      ? createElement("div", "placeholder", missingText)
      : Object.assign(new Image(), { loading: "lazy", alt: sample.label, src: images[sample.image] }),
    createElement("p", "kept-row", title),
    caption,
    createElement("p", "label", sample.label),
  );
  return figure;
}

function createCard(index, isEnlarged) {
  const row = rows[index];
  const card = getElement("card").content.firstElementChild.cloneNode(true);
  const unavailableText = "Input changed or unavailable";
  const missingText = row.values.status === "ok" ? unavailableText : `No image: ${row.values.status}`;
  const samples = card.querySelector(".samples");
  card.dataset.index = index;
  samples.append(createSample(row, missingText));
  if (row.keptRow) samples.append(createSample(row.keptRow, unavailableText, "The kept row"));
  for (const { name, evidence } of row.reasons) {
    const item = Object.assign(createElement("li", ""), { title: meanings[name] });
    item.append(createElement("code", "", name), createElement("span", "", evidence));
    if (isEnlarged) item.append(" ", createElement("span", "muted", `· ${meanings[name]}`));
    card.querySelector(".reasons").append(item);
  }
  if (isEnlarged) showValues(card, columns);
  showMark(card);
  return card;
}

function showValues(card, names) {
  const row = rows[card.dataset.index];
  const items = names
    .filter((name) => getValue(row, name) !== undefined)
    .flatMap((name) => [createElement("dt", "", name), createElement("dd", "", formatValue(row.values[name]))]);
  card.querySelector(".values").replaceChildren(...items);
}

function showMark(card) {
  card.dataset.decision = marks[card.dataset.index];
  for (const button of card.querySelectorAll("button")) {
    button.ariaPressed = button.dataset.decision === card.dataset.decision;
  }
}

function showStatus() {
  const [keepCount, dropCount] = ["keep", "drop"].map((name) => marks.filter((mark) => mark === name).length);
  getElement("status").textContent = `${shownIndices.length} shown · ${keepCount} keep · ${dropCount} drop`;
}

function applyFilters() {
  const [search, reason, decision, sortColumn] = ["search", "reason", "decision", "sort"].map(
    (id) => getElement(id).value,
  );
  const sortValues = rows.map((row, index) => (sortColumn ? getValue(row, sortColumn) : index));
  const isNumeric = sortColumn !== "" && sortValues.some((value) => typeof value === "number");
  const [minimum, maximum] = ["minimum", "maximum"].map((id) => {
    getElement(id).disabled = !isNumeric;
    return isNumeric ? getElement(id).valueAsNumber : NaN;
  });
  const isShown = (row, index) =>
    searchTexts[index].includes(search.trim().toLowerCase()) &&
    (!reason || row.reasons.some(({ name }) => name === reason)) &&
    (decision === "any" || marks[index] === decision) &&
    (Number.isNaN(minimum) || sortValues[index] >= minimum) &&
    (Number.isNaN(maximum) || sortValues[index] <= maximum);
  const sign = getElement("descending").checked ? -1 : 1;
  const compareRows = (first, second) => {
    const [left, right] = [sortValues[first], sortValues[second]];
    return (left === undefined) - (right === undefined) || sign * ((left > right) - (left < right));
  };
  shownIndices = [...rows.keys()].filter((index) => isShown(rows[index], index)).sort(compareRows);
  const valueNames = [...new Set([...queriedColumns, sortColumn])];
  const shownCards = shownIndices.map((index) => cards[index]);
  for (const card of shownCards) showValues(card, valueNames);
  grid.replaceChildren(...shownCards);
  selectRow(shownIndices[0] ?? null);
  showStatus();
}

function selectRow(index) {
  cards[currentIndex]?.classList.remove("current");
  cards[index]?.classList.add("current");
  currentIndex = index;
}

function moveSelection(offset) {
  const index = shownIndices[shownIndices.indexOf(currentIndex) + offset] ?? currentIndex;
  selectRow(index);
  cards[index].scrollIntoView({ block: "nearest" });
  if (viewer.open) enlargeCurrentRow();
  else cards[index].focus({ preventScroll: true });
}

function enlargeCurrentRow() {
  viewer.replaceChildren(createCard(currentIndex, true));
  viewer.showModal();
  viewer.firstElementChild.focus();
}

function markRows(indices, decision) {
  for (const index of indices) {
    marks[index] = decision;
    showMark(cards[index]);
  }
  if (viewer.open) showMark(viewer.firstElementChild);
  showStatus();
  try {
    localStorage.setItem(storageKey, JSON.stringify(marks));
  } catch {
    // The browser may deny storage to a local file. The marks then last until the page is closed.
  }
}

function restoreMarks() {
  try {
    marks = JSON.parse(localStorage.getItem(storageKey)) ?? marks;
  } catch {
    // As in `markRows`.
  }
}

function encodeCell(value) {
  return `"${String(value).replace(FORMULA_PREFIX, "'$&").replaceAll('"', '""')}"`;
}

function saveCsv() {
  const lines = rows.flatMap((row, index) => {
    const decision = marks[index] || (row.decision && "clear");
    return decision ? [[row.shard, row.row, row.id, decision, row.contentKey].map(encodeCell).join()] : [];
  });
  // Excel reads the file as UTF-8 only with the byte order mark.
  const text = ["\ufeffshard,row,id,decision,content_key", ...lines, ""].join("\r\n");
  const href = URL.createObjectURL(new Blob([text], { type: "text/csv" }));
  const pageName = decodeURIComponent(location.pathname.split("/").pop()).replace(/\.html?$/i, "");
  Object.assign(createElement("a", ""), { href, download: `${pageName || "review"}.csv` }).click();
  savedMarks = marks.join();
}

function handleClick({ target }) {
  const card = target.closest(".card");
  if (target === viewer) viewer.close(); // its backdrop
  if (!card) return;
  selectRow(Number(card.dataset.index));
  if (target.matches("button")) {
    const { decision } = target.dataset;
    markRows([currentIndex], marks[currentIndex] === decision ? "" : decision);
    card.focus({ preventScroll: true });
  } else if (target.matches("img, .placeholder")) {
    toggleViewer();
  }
}

function toggleViewer() {
  if (viewer.open) viewer.close();
  else enlargeCurrentRow();
}

function handleKey(event) {
  const isControlKey = event.key === "Enter" && event.target.matches("button");
  const isTyping = event.target.matches("input:not([type=checkbox]), select");
  if (isControlKey || isTyping || event.ctrlKey || event.metaKey || event.altKey) return;
  const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
  const columnCount = viewer.open ? 1 : getComputedStyle(grid).gridTemplateColumns.split(" ").length;
  const offset = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columnCount, ArrowDown: columnCount }[key];
  if (key === "s") saveCsv();
  else if (currentIndex === null) return;
  else if (offset) moveSelection(offset);
  else if (key === "Enter") toggleViewer();
  else if (key in DECISION_KEYS) {
    markRows([currentIndex], DECISION_KEYS[key]);
    moveSelection(1);
  } else return;
  event.preventDefault();
}

function handleFilterChange({ target }) {
  if (target.id === "sort") getElement("minimum").value = getElement("maximum").value = "";
  applyFilters();
}

restoreMarks();
const cards = rows.map((_, index) => createCard(index, false));
const searchTexts = rows.map(({ caption, label, values }) =>
  [caption, label, ...Object.values(values).filter((value) => typeof value === "string")].join("\n").toLowerCase(),
);
const reasonNames = rows.flatMap((row) => row.reasons.map(({ name }) => name));
for (const [name, occurrences] of Map.groupBy(reasonNames.sort(), (name) => name)) {
  getElement("reason").add(new Option(`${name} (${occurrences.length})`, name));
}
for (const name of columns) getElement("sort").add(new Option(name, name));
applyFilters();

for (const decision of ["keep", "drop"]) {
  getElement(`${decision}-rest`).addEventListener("click", () =>
    markRows(shownIndices.filter((index) => !marks[index]), decision),
  );
}
for (const menu of document.querySelectorAll("select")) {
  menu.addEventListener("change", () => menu.blur()); // so that K and D mark rows again
}
getElement("filters").addEventListener("input", handleFilterChange);
getElement("save").addEventListener("click", saveCsv);
document.addEventListener("click", handleClick);
document.addEventListener("keydown", handleKey);
window.addEventListener("beforeunload", (event) => {
  if (marks.join() !== savedMarks) event.preventDefault();
});
