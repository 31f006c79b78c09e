// Where visdom puts each pane: left to right, starting a new shelf when one is full.
function ShelfFirst(panes) {
  this.content = panes; // visdom appends to this
  this.position = (wanted, columns) => {
    let right = 0, top = 0, bottom = 0, place;
    for (const pane of panes.slice(0, wanted + 1)) {
      if (right > 0 && right + pane.width > columns) [right, top] = [0, bottom];
      place = { x: right, y: top };
      right += pane.width;
      bottom = Math.max(bottom, top + pane.height);
    }
    return place;
  };
}
window.Bin = { ShelfFirst };
