// Filters the runs. The page is whole without this script, so the filters are hidden until it runs.
(() => {
  const form = /** @type {HTMLFormElement} */ (document.querySelector("form.filters"));
  const search = /** @type {HTMLInputElement} */ (form.querySelector("input"));
  const count = /** @type {HTMLOutputElement} */ (document.querySelector("#runs output"));
  const selects = [...form.querySelectorAll("select")];
  const runs = [...document.querySelectorAll("details.run")].map((element) => ({
    element,
    fits: (element.getAttribute("data-fits") ?? "").split(" "),
    text: (element.querySelector(".name")?.textContent ?? "").toLowerCase(),
  }));

  function filter() {
    const words = search.value.toLowerCase().split(/\s+/);
    const chosen = selects.map((select) => select.value).filter(Boolean);
    let shown = 0;
    for (const { element, fits, text } of runs) {
      const fitsAll =
        chosen.every((word) => fits.includes(word)) && words.every((word) => text.includes(word));
      element.toggleAttribute("hidden", !fitsAll);
      shown += Number(fitsAll);
    }
    count.value = shown < runs.length ? `${shown} of ${runs.length}` : "";
  }

  // A link to a run or to a group replaces the filters, which might hide what it leads to.
  document.addEventListener("click", ({ target }) => {
    const link = target instanceof Element && target.closest('a[href^="#run"]');
    if (!link) return;
    form.reset();
    const word = link.getAttribute("data-filter");
    for (const option of form.querySelectorAll("option")) {
      if (option.value === word) option.selected = true;
    }
    filter();
    const run = document.querySelector(link.getAttribute("href") ?? "")?.closest("details");
    if (run) run.open = true;
  });
  form.addEventListener("input", filter);
  form.addEventListener("submit", (event) => event.preventDefault());
  form.hidden = runs.length < 2;
})();
