// A sortable table whose rows keep their elements, and so their focus and selection, from one refresh to the next.
import { $, add, setText } from "./dom.js";
import { BYTES, whole } from "./units.js";

const MAX_ROWS = 200;
const collator = new Intl.Collator("en", { numeric: true });
const compare = (a, b) => (typeof a === "number" ? a - b : collator.compare(a, b));

// A column has a `title` and a `kind` (its cells' class), and functions of an item: the `value` to sort by and,
// optionally, its `text`, the `style` of that text, a `note` under it and a `warning` under that.
// An `action` is a button in each row: its `title`, and the functions `label`, `allowed` and `run`.
export class Table {
  #element; #key; #columns; #action; #whenEmpty;
  #items = new Map();
  #rows = new Map();
  #sort = null;
  #showsAll = false;

  constructor(element, { key, columns, action, whenEmpty }) {
    [this.#element, this.#key, this.#columns, this.#action, this.#whenEmpty] = [element, key, columns, action, whenEmpty];
    add(element.createCaption(), "span");
    add(element.caption, "button", { type: "button", textContent: "Show all" }).addEventListener("click", () => {
      this.#showsAll = true;
      element.focus({ preventScroll: true });
      this.#draw(false);
    });
    const head = element.createTHead().insertRow();
    for (const column of columns) {
      const cell = add(head, "th", { scope: "col", className: column.kind ?? "" });
      add(cell, "button", { type: "button", textContent: column.title });
      cell.addEventListener("click", () => this.#sortBy(column, cell));
    }
    if (action) add(head, "th", { className: "action", ariaLabel: "Action" });
    element.createTBody();
  }

  show(items) {
    this.#items = new Map(items.map((item) => [this.#key(item), item]));
    this.#draw(this.#isInUse());
  }

  clear() {
    this.#items.clear();
    this.#draw(false);
  }

  #isInUse() {
    const [body, selection] = [this.#element.tBodies[0], getSelection()];
    return body.matches(":hover") || (!selection.isCollapsed && body.contains(selection.anchorNode));
  }

  #sortBy(column, cell) {
    const first = column.kind?.includes("number") ? -1 : 1;
    this.#sort = { column, sign: this.#sort?.column === column ? -this.#sort.sign : first };
    for (const other of cell.parentElement.cells) other.ariaSort = null;
    cell.ariaSort = this.#sort.sign > 0 ? "ascending" : "descending";
    this.#draw(false);
  }

  // While it is `held`, no row moves: one that has ended is struck out, and new ones go last.
  #draw(held) {
    let items = [...this.#items.values()];
    let omitted = [];
    if (items.length > MAX_ROWS && !this.#showsAll) omitted = items.sort((a, b) => b.bytes - a.bytes).splice(MAX_ROWS);
    if (this.#sort) {
      const { column, sign } = this.#sort;
      items = items.sort((a, b) => sign * compare(column.value(a), column.value(b)));
    }
    const keys = new Set(items.map(this.#key));
    for (const key of keys) if (!this.#rows.has(key)) this.#rows.set(key, this.#newRow(key));
    for (const [key, row] of this.#rows) {
      if (held || keys.has(key)) this.#fill(row, this.#items.get(key));
      else this.#remove(key, row);
    }
    const wanted = [...keys].map((key) => this.#rows.get(key));
    if (!held) this.#arrange(wanted);
    const rows = [...this.#element.tBodies[0].rows];
    const rest = BYTES.format(omitted.reduce((sum, item) => sum + item.bytes, 0));
    const notes = [
      !rows.length && this.#whenEmpty,
      omitted.length && `The ${MAX_ROWS} largest of ${whole(this.#items.size)}. The others hold ${rest}.`,
      rows.some((row, n) => row !== wanted[n]) && "Rows stay in place while you point at them or select their text.",
    ].filter(Boolean);
    const caption = this.#element.caption;
    setText($("span", caption), notes.join(" "));
    $("button", caption).hidden = !omitted.length;
    caption.hidden = !notes.length;
    this.#element.tHead.hidden = !rows.length;
  }

  #newRow(key) {
    const row = this.#element.tBodies[0].insertRow();
    for (const column of this.#columns) {
      const cell = add(row, "td", { className: column.kind ?? "" });
      cell.dataset.title = column.title;
      add(cell, "bdi");
      add(cell, "small");
      add(cell, "small", { className: "old" });
    }
    if (this.#action) {
      const button = add(add(row, "td", { className: "action" }), "button", { type: "button", textContent: this.#action.title });
      button.addEventListener("click", () => this.#action.run(this.#items.get(key)));
    }
    return row;
  }

  #fill(row, item) {
    row.classList.toggle("gone", !item);
    if (this.#action) $("button", row).disabled = !item || !this.#action.allowed(item);
    if (!item) return;
    if (this.#action) $("button", row).ariaLabel = this.#action.label(item);
    this.#columns.forEach((column, n) => {
      const [text, note, warning] = row.cells[n].children;
      const value = column.value(item);
      setText(text, column.text?.(value) ?? (typeof value === "number" ? whole(value) : value));
      text.className = column.style?.(item) ?? "";
      setText(note, column.note?.(item) ?? "");
      setText(warning, column.warning?.(item) ?? "");
    });
  }

  #remove(key, row) {
    if (row.contains(document.activeElement)) this.#element.focus({ preventScroll: true });
    row.remove();
    this.#rows.delete(key);
  }

  // Moving an element takes its focus and selection, so the others move around the row that has either.
  #arrange(wanted) {
    const body = this.#element.tBodies[0];
    if (wanted.every((row, n) => row === body.rows[n])) return;
    const having = (node) => wanted.find((row) => row.contains(node));
    const fixed = having(document.activeElement) ?? having(getSelection().anchorNode) ?? wanted[0];
    const at = wanted.indexOf(fixed);
    fixed.before(...wanted.slice(0, at));
    fixed.after(...wanted.slice(at + 1));
  }
}
