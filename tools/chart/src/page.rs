//! What the charts share: their colours, their type, and a heading with a legend.

use plotters::{
    coord::Shift,
    prelude::*,
    style::text_anchor::{HPos, Pos, VPos},
};

use crate::Result;

/// Blue and orange stay apart for readers who confuse red and green.
pub(crate) const BLUE: RGBColor = RGBColor(0x1f, 0x6f, 0xc5);
pub(crate) const ORANGE: RGBColor = RGBColor(0xc9, 0x5f, 0x00);
pub(crate) const GREY: RGBColor = RGBColor(0x8c, 0x95, 0x9f);
pub(crate) const GRID: RGBColor = RGBColor(0xdf, 0xe3, 0xe8);
pub(crate) const INK: RGBColor = RGBColor(0x1f, 0x23, 0x28);
const FAINT_INK: RGBColor = RGBColor(0x59, 0x63, 0x6e);

const FONT: &str = "Helvetica, Arial, sans-serif";
const WIDTH: u32 = 800;
const HEADING_HEIGHT: u32 = 92;
const MARGIN: i32 = 24;

pub(crate) type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

pub(crate) struct Page<'a> {
    pub(crate) heading: &'a str,
    pub(crate) note: &'a str,
    pub(crate) legend: &'a [(RGBColor, &'a str)],
    /// Of the area under the legend.
    pub(crate) height: usize,
}

impl Page<'_> {
    /// Returns the SVG. It has a background, since an image can't tell what colour its page is.
    pub(crate) fn draw(&self, body: impl FnOnce(&Area) -> Result) -> Result<String> {
        let mut svg = String::new();
        {
            let size = (WIDTH, HEADING_HEIGHT + u32::try_from(self.height)?);
            let page = SVGBackend::with_string(&mut svg, size).into_drawing_area();
            page.fill(&WHITE)?;
            page.draw_text(self.heading, &strong(21).pos(at(HPos::Left)), (MARGIN, 28))?;
            page.draw_text(self.note, &note().pos(at(HPos::Left)), (MARGIN, 50))?;
            for (x, (colour, label)) in (MARGIN..).step_by(256).zip(self.legend) {
                page.draw(&Rectangle::new([(x, 71), (x + 16, 81)], colour.filled()))?;
                page.draw_text(label, &note().pos(at(HPos::Left)), (x + 22, 76))?;
            }
            body(&page.margin(HEADING_HEIGHT, 0, MARGIN, MARGIN))?;
            page.present()?;
        }
        Ok(svg)
    }
}

pub(crate) fn plain() -> TextStyle<'static> {
    (FONT, 16).into_font().color(&INK)
}

pub(crate) fn strong(size: i32) -> TextStyle<'static> {
    (FONT, size, FontStyle::Bold).into_font().color(&INK)
}

pub(crate) fn note() -> TextStyle<'static> {
    (FONT, 15).into_font().color(&FAINT_INK)
}

/// Anchors text by the middle of that side.
pub(crate) fn at(side: HPos) -> Pos {
    Pos::new(side, VPos::Center)
}
