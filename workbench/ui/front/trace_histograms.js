// Two histograms on one axis, the first filled and the second as a line.

const CHART = { width: 280, height: 50, left: 2, right: 278, top: 2, bottom: 37 };

function histogramPath({ counts, low, high }, x, tallest) {
  // The heights are logarithmic, because the few outliers matter more to rounding than the many values near zero.
  const y = (count) => CHART.bottom - (Math.log1p(count) / Math.log1p(tallest)) * (CHART.bottom - CHART.top);
  const width = Math.max(x(high) - x(low), 1) / counts.length;
  const steps = counts.map((count) => `V${y(count)}h${width}`);
  return `M${x(low)},${CHART.bottom}${steps.join("")}V${CHART.bottom}`;
}

// `kept` is the range that rounding does not clip, if there is one.
function histograms(label, first, second, kept = []) {
  const ends = [first.low, first.high, second.low, second.high, ...kept];
  if (ends.includes(null)) return note("Some of these values are infinite or not a number, so they cannot be drawn.");
  const low = Math.min(...ends);
  const high = Math.max(...ends);
  const x = (value) => CHART.left + (high > low ? (value - low) / (high - low) : 0.5) * (CHART.right - CHART.left);
  const tallest = Math.max(1, ...first.counts, ...second.counts);
  const line = CHART.height - 2;
  const parts = [
    svg("title", {}, "This shows how often each value occurs. The heights are logarithmic, so that rare values show."),
    svg("path", { class: "wb-grid", d: `M${CHART.left},${CHART.bottom}H${CHART.right}` }),
    svg("path", { class: "wb-first", d: histogramPath(first, x, tallest) }),
    svg("path", { class: "wb-second", d: histogramPath(second, x, tallest) }),
    ...kept.map((end) => svg("path", { class: "wb-clip", d: `M${x(end)},0V${CHART.bottom + 3}` })),
    svg("text", { x: CHART.left, y: line }, number(low)),
    svg("text", { x: CHART.right, y: line, "text-anchor": "end" }, number(high)),
  ];
  const isZeroClearOfEnds = x(0) > CHART.left + 45 && x(0) < CHART.right - 45;
  if (isZeroClearOfEnds) parts.push(svg("text", { x: x(0), y: line, "text-anchor": "middle" }, "0"));
  const viewBox = `0 0 ${CHART.width} ${CHART.height}`;
  return svg("svg", { class: "wb-histogram", viewBox, role: "img", "aria-label": label }, ...parts);
}
