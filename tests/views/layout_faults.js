// Measures the pages in this document's frames, and replaces them with what it found, as JSON.
addEventListener("load", () => {
  const found = { labels: 0, faults: [] };
  for (const frame of document.querySelectorAll("iframe")) {
    const root = frame.contentDocument.documentElement;
    const fault = (what) => found.faults.push(`${frame.title} at ${frame.width}: ${what}`);
    for (const folded of root.querySelectorAll("details")) folded.open = true;
    if (root.scrollWidth > root.clientWidth) fault("the page scrolls sideways");
    for (const chart of root.querySelectorAll("figure")) {
      const labels = [...chart.querySelectorAll("text")]
        .map((text) => [text.textContent, text.getBoundingClientRect()])
        .filter(([, box]) => box.width);
      found.labels += labels.length;
      labels.forEach(([text, a], index) => {
        if (a.left < 0 || a.right > root.clientWidth) fault(`${text} is clipped`);
        for (const [other, b] of labels.slice(index + 1)) {
          if (a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom) {
            fault(`${text} covers ${other}`);
          }
        }
      });
    }
  }
  document.body.textContent = JSON.stringify(found);
});
