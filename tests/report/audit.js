// Lists the text on a page that is under 12 px, under WCAG's contrast of 4.5:1, or cut off.
() => {
  const context = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const luminance = (colours) => {
    for (const colour of colours) {
      context.fillStyle = colour;
      context.fillRect(0, 0, 1, 1);
    }
    const [r, g, b] = [...context.getImageData(0, 0, 1, 1).data].map((byte) =>
      byte <= 10 ? byte / 255 / 12.92 : ((byte / 255 + 0.055) / 1.055) ** 2.4,
    );
    return 0.2126 * r + 0.7152 * g + 0.0722 * b;
  };
  const faults = new Set();
  if (document.documentElement.scrollWidth > innerWidth) faults.add("the page scrolls sideways");
  for (const element of document.querySelectorAll("body *")) {
    const text = [...element.childNodes].find((node) => node.nodeType === 3 && node.data.trim());
    if (!text || !element.checkVisibility() || element.ariaDisabled === "true") continue;
    const style = getComputedStyle(element);
    const isDrawn = element instanceof SVGElement;
    const behind = [];
    for (let each = element; each; each = each.parentElement) {
      behind.unshift(getComputedStyle(each).backgroundColor);
    }
    const [dark, light] = [luminance(behind), luminance([isDrawn ? style.fill : style.color])].sort((a, b) => a - b);
    const size = parseFloat(style.fontSize) * (isDrawn ? element.getScreenCTM().a : 1);
    const frame = element.closest(".scroll, section, .tile, aside, body").getBoundingClientRect();
    if ((light + 0.05) / (dark + 0.05) < 4.5) faults.add(`faint: ${text.data}`);
    if (size < 11.99) faults.add(`small: ${text.data}`);
    if (element.getBoundingClientRect().right > frame.right + 1) faults.add(`cut: ${text.data}`);
  }
  return [...faults];
}
