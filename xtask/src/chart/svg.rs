//! Writes the few SVG shapes that the charts need.

/// Blue and orange stay apart for readers who confuse red and green.
pub(super) const BLUE: &str = "#1f6fc5";
pub(super) const ORANGE: &str = "#c95f00";
pub(super) const GREY: &str = "#8c959f";
pub(super) const GRID: &str = "#dfe3e8";
pub(super) const INK: &str = "#1f2328";

pub(super) const WIDTH: f64 = 800.0;
pub(super) const MARGIN: f64 = 24.0;

const STYLE: &str = "text { font: 13px Helvetica, Arial, sans-serif; fill: #1f2328 } \
    .heading { font-size: 17px } .heading, .strong { font-weight: bold } \
    .note { font-size: 12px; fill: #59636e } \
    .middle { text-anchor: middle } .end { text-anchor: end }";

pub(super) type Point = (f64, f64);

pub(super) struct Svg(Vec<String>);

impl Svg {
    /// It has a background of its own, since an image can't tell what colour its page is.
    pub(super) fn new(height: f64, heading: &str, note: &str) -> Self {
        let mut svg = Self(vec![
            format!(
                "<svg xmlns='http://www.w3.org/2000/svg' role='img' width='{WIDTH}' \
                 height='{height}' viewBox='0 0 {WIDTH} {height}'>"
            ),
            format!("<title>{}</title>", escape(heading)),
            format!("<style>{STYLE}</style>"),
            format!("<rect width='{WIDTH}' height='{height}' rx='8' fill='#fff'/>"),
        ]);
        svg.text((MARGIN, 34.0), "heading", heading);
        svg.text((MARGIN, 54.0), "note", note);
        svg
    }

    /// `class` holds names from [`STYLE`].
    pub(super) fn text(&mut self, (x, y): Point, class: &str, text: &str) {
        self.0.push(format!("<text x='{x:.1}' y='{y:.1}' class='{class}'>{}</text>", escape(text)));
    }

    pub(super) fn line(&mut self, points: &[Point], colour: &str, width: f64) {
        let points = list(points);
        self.0.push(format!(
            "<polyline points='{points}' fill='none' stroke='{colour}' stroke-width='{width}'/>"
        ));
    }

    /// `hint` shows under the pointer.
    pub(super) fn shape(&mut self, points: &[Point], colour: &str, hint: &str) {
        let (points, hint) = (list(points), escape(hint));
        self.0.push(format!(
            "<polygon points='{points}' fill='{colour}'><title>{hint}</title></polygon>"
        ));
    }

    /// An entry of the legend, which is one row under the heading.
    pub(super) fn key(&mut self, x: f64, colour: &str, label: &str) {
        self.line(&[(x, 76.0), (x + 16.0, 76.0)], colour, 10.0);
        self.text((x + 22.0, 80.0), "note", label);
    }

    pub(super) fn finish(self) -> String {
        self.0.join("\n") + "\n</svg>\n"
    }
}

fn list(points: &[Point]) -> String {
    points.iter().map(|(x, y)| format!("{x:.1},{y:.1}")).collect::<Vec<_>>().join(" ")
}

/// For text between tags. XML has no way to write most control characters.
fn escape(text: &str) -> String {
    let text = text.replace(|c: char| c.is_control() || matches!(c, '\u{fffe}' | '\u{ffff}'), " ");
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn markup_and_control_characters_are_defused() {
        assert_eq!(escape("<a>&lt;\0µ"), "&lt;a&gt;&amp;lt; µ");
    }
}
