// A bar for each minute of the last hour. The pointer or the arrow keys select one.

import { createElement, findElement, setChildren, setText } from "./dom.js";
import { formatNumber } from "./format.js";

const bars = findElement("#chart .bars");
let minutes = [];
let selectedIndex = 59;

const formatTime = (minute) => new Date(minute.start_time * 1000).toLocaleTimeString([], { timeStyle: "short" });

/** Draw `allMinutes`, and dim all but the last `minuteCount`. */
export function drawChart(allMinutes, minuteCount) {
  minutes = allMinutes;
  const peak = Math.max(...minutes.map(({ admitted, refused }) => admitted + refused));
  setChildren(bars, minutes.map((minute, index) => {
    const segments = ["admitted", "refused"].filter((outcome) => minute[outcome]).map((outcome) => {
      const segment = createElement("i", outcome);
      segment.style.height = `${(100 * minute[outcome]) / peak}%`;
      return segment;
    });
    return createElement("div", index < minutes.length - minuteCount ? "out-of-range" : "", ...segments);
  }));
  setText(findElement("#chart .peak"), peak ? `${formatNumber(peak)} per minute` : "");
  findElement("#chart .empty").hidden = peak > 0;
  const ticks = [0, 15, 30, 45].map((index) => formatTime(minutes[index]));
  setChildren(findElement("#chart .axis"), [...ticks, "now"].map((tick) => createElement("span", "", tick)));
  selectMinute(selectedIndex);
}

/** Describe the minute at `index`, which is clamped to the chart. */
function selectMinute(index) {
  if (!minutes.length) return;
  selectedIndex = Math.max(0, Math.min(minutes.length - 1, index));
  const minute = minutes[selectedIndex];
  const time = selectedIndex === minutes.length - 1 ? "Current minute" : formatTime(minute);
  const text = `${time}: ${formatNumber(minute.admitted)} admitted, ${formatNumber(minute.refused)} refused`;
  [...bars.children].forEach((bar, barIndex) => bar.classList.toggle("selected", barIndex === selectedIndex));
  Object.assign(bars, { ariaValueNow: selectedIndex, ariaValueText: text });
  setText(findElement("#chart figcaption"), text);
}

bars.addEventListener("pointermove", (event) => {
  const { left, width } = bars.getBoundingClientRect();
  selectMinute(Math.floor(((event.clientX - left) / width) * minutes.length));
});
bars.addEventListener("pointerleave", (event) => event.pointerType === "mouse" && selectMinute(Infinity));
bars.addEventListener("keydown", (event) => {
  const index = { ArrowLeft: selectedIndex - 1, ArrowRight: selectedIndex + 1, Home: 0, End: Infinity }[event.key];
  if (index === undefined) return;
  event.preventDefault();
  selectMinute(index);
});
