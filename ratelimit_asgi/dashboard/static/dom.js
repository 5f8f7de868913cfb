// DOM updates that preserve focus, selections and clicks in progress.

export const findElement = (selector) => document.querySelector(selector);

/** Return a new element. Strings in `children` become text nodes, never markup. */
export function createElement(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...children);
  return element;
}

/** Set `text` if it differs. A rewrite clears the selection and repeats a live region. */
export function setText(target, text) {
  if (target.textContent !== text) target.textContent = text;
}

/** Replace only the nodes that differ, because replacing a pressed button discards the click. */
function patchChildren(target, children) {
  children.forEach((child, index) => {
    const existing = target.childNodes[index];
    if (!existing) target.append(child);
    else if (existing.cloneNode().isEqualNode(child.cloneNode())) patchChildren(existing, [...child.childNodes]);
    else existing.replaceWith(child);
  });
  while (target.childNodes.length > children.length) target.lastChild.remove();
}

/** Set the children of `target`. If rows move, the focus follows the control's `data-id`. */
export function setChildren(target, children) {
  const focusedId = target.contains(document.activeElement) && document.activeElement.dataset.id;
  patchChildren(target, children);
  const control = focusedId && target.querySelector(`[data-id="${CSS.escape(focusedId)}"]`);
  if (control) control.focus({ preventScroll: true });
}
