import { setUpAlgorithms } from "./algorithms.js";
import { setUpAsk } from "./ask.js";
import { setUpCallers } from "./callers.js";
import { setUpPing } from "./ping.js";
import { setUpQueue } from "./queue.js";

setUpPing(document.querySelector("#ping"));
setUpAlgorithms(document.querySelector("#algorithms"));
setUpAsk(document.querySelector("#ask"));
setUpCallers(document.querySelector("#callers"));
setUpQueue(document.querySelector("#queue"));
