// How a mouse, a finger and the keyboard read and zoom a chart. uPlot itself has the mouse's drag.

const MOUSE_REACH = 10;
const FINGER_REACH = 22;
// The wheel's pixels that double or halve the range.
const WHEEL_PIXELS = 160;
// A wheel that has scrolled the page within this time goes on doing so, also over a chart.
const SCROLL_MILLISECONDS = 400;

let pageScrolledAt = -Infinity;
addEventListener("wheel", (event) => event.defaultPrevented || (pageScrolledAt = event.timeStamp), { passive: true });

function listenToPointers(chart, board) {
  const { element } = chart;
  // The fingers that are down, each with the place on the axis that it holds.
  const fingers = new Map();
  const isFinger = (event) => event.pointerType === "touch";
  const point = (event) =>
    isFinger(event)
      ? board.point(chart.pointNear(event, FINGER_REACH))
      : board.hover(() => chart.pointNear(event, MOUSE_REACH));

  function pinch() {
    const [one, other] = [...fingers.values()];
    const { left, width } = chart.area.getBoundingClientRect();
    const perPixel = (other.x - one.x) / (other.clientX - one.clientX);
    const from = one.x - (one.clientX - left) * perPixel;
    if (perPixel > 0 && perPixel < Infinity) board.zoomTo([from, from + width * perPixel]);
  }

  element.addEventListener("pointerdown", (event) => {
    if (isFinger(event)) fingers.set(event.pointerId, { x: chart.xOf(event), clientX: event.clientX });
    point(event);
  });
  element.addEventListener("pointermove", (event) => {
    const finger = fingers.get(event.pointerId);
    if (finger) Object.assign(finger, { clientX: event.clientX }, fingers.size === 1 && { x: chart.xOf(event) });
    if (fingers.size === 2) pinch();
    else point(event);
  });
  for (const end of ["pointerup", "pointercancel"])
    element.addEventListener(end, (event) => fingers.delete(event.pointerId));
  // A finger covers what it points at, so its numbers stay.
  element.addEventListener("pointerleave", (event) => isFinger(event) || board.point(null));
  element.addEventListener("dblclick", (event) =>
    board.isZoomed ? board.zoomTo(null) : board.zoomBy(1 / FANOUT, chart.xOf(event)),
  );
  element.addEventListener(
    "wheel",
    (event) => {
      const { deltaX, deltaY } = event;
      const isSideways = event.shiftKey || Math.abs(deltaX) > Math.abs(deltaY);
      const isMeant = event.ctrlKey || chart.name === "loss" || element.matches(":focus");
      if (!isMeant || (!event.ctrlKey && event.timeStamp < pageScrolledAt + SCROLL_MILLISECONDS)) return;
      // With nothing more to show, the wheel scrolls the page.
      if (!board.isZoomed && (isSideways || deltaY > 0)) return;
      event.preventDefault();
      if (isSideways) board.panBy((deltaX || deltaY) / chart.area.clientWidth);
      else board.zoomBy(2 ** (deltaY / WHEEL_PIXELS), chart.xOf(event));
    },
    { passive: false },
  );
}

function listenToKeys(chart, board) {
  function move(points) {
    const { xs } = chart;
    const found = xs.findIndex((x) => x >= (board.pointed ?? Infinity));
    const index = (found < 0 ? xs.length : found) + points;
    if (board.pointed != null && (index < 0 || index >= xs.length)) board.panBy(Math.sign(points) / 4);
    board.point(xs[Math.min(xs.length - 1, Math.max(0, index))]);
  }

  chart.element.addEventListener("keydown", (event) => {
    const stride = event.shiftKey ? Math.ceil(chart.xs.length / 20) : 1;
    const action = {
      ArrowLeft: () => move(-stride),
      ArrowRight: () => move(stride),
      Home: () => board.point(chart.xs[0]),
      End: () => board.point(chart.xs.at(-1)),
      "+": () => board.zoomBy(1 / 2),
      "=": () => board.zoomBy(1 / 2),
      "-": () => board.zoomBy(2),
      Escape: () => board.zoomTo(null),
    }[event.key];
    if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    action();
  });
}
