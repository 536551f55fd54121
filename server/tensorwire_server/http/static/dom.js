// Changing the page without disturbing its reader. Whatever the server says goes in as text.

export const $ = (selector, root = document) => root.querySelector(selector);

export function add(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

// Rewriting equal text would drop the selection of someone who is copying an id.
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

export function resize(parent, count, make) {
  while (parent.children.length < count) parent.append(make());
  while (parent.children.length > count) parent.lastElementChild.remove();
}

// The row under the pointer stays there, whatever `change` does to the height of what is above it.
export function keepingStill(change) {
  const [row, style] = [$("tbody tr:hover"), document.body.style];
  if (!row) {
    style.minHeight = style.paddingTop = "";
    return change();
  }
  const top = row.getBoundingClientRect().top;
  const drift = () => row.getBoundingClientRect().top - top;
  change();
  if (!row.isConnected || Math.abs(drift()) < 1) return;
  style.minHeight = `${scrollY + drift() + innerHeight}px`;
  scrollBy(0, drift());
  if (drift() <= -1) style.paddingTop = `${parseFloat(style.paddingTop || 0) - drift()}px`;
}
