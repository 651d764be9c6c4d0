//! Draws each job's GPUs over time, as SVG.

use std::{collections::BTreeMap, fmt};

use super::Report;

const COLOURS: [&str; 8] = ["#3b6fb6", "#e08a1e", "#3f9b5a", "#c8453c", "#8565b5", "#2aa3a8", "#c45fa0", "#8a8a3a"];
const WIDTH: f64 = 1100.0;
const HEIGHT: f64 = 380.0;
const LEFT: f64 = 60.0;
const TOP: f64 = 64.0;

struct Chart<'a>(&'a Report);

impl Report {
    /// An SVG picture: time runs to the right, and each job's GPUs are stacked in the colour of its application.
    pub fn chart(&self) -> impl fmt::Display {
        Chart(self)
    }
}

impl fmt::Display for Chart<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Report { policy, mean_completion_s, gpu_hours, .. } = self.0;
        let width = LEFT + WIDTH + 30.0;
        let height = TOP + HEIGHT + 50.0;
        writeln!(
            f,
            r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="13">"#
        )?;
        writeln!(f, r#"<rect width="{width}" height="{height}" fill="white"/>"#)?;
        let title =
            format!("GPUs under {policy:?}: mean completion {mean_completion_s:.0} s, {gpu_hours:.0} GPU-hours");
        writeln!(f, r#"<text x="{LEFT}" y="24" font-size="16">{title}</text>"#)?;
        self.draw_axes(f)?;
        let colours = self.draw_legend(f)?;
        self.draw_jobs(f, &colours)?;
        writeln!(f, "</svg>")
    }
}

impl<'a> Chart<'a> {
    fn draw_axes(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for gpus in (0..=4).map(|quarter| self.gpus() * quarter / 4) {
            let y = self.y(gpus);
            writeln!(f, r##"<path d="M{LEFT} {y}h{WIDTH}" stroke="#ddd"/>"##)?;
            writeln!(f, r#"<text x="{}" y="{}" text-anchor="end">{gpus}</text>"#, LEFT - 8.0, y + 4.0)?;
        }
        let hours = self.end() / 3600.0;
        let decade = 10f64.powf((hours / 10.0).log10().floor());
        let step =
            [1.0, 2.0, 5.0].map(|it| it * decade).into_iter().find(|it| hours / it <= 10.0).unwrap_or(10.0 * decade);
        for hour in (0..=10).map(|index| f64::from(index) * step).filter(|hour| *hour <= hours) {
            let x = self.x(hour * 3600.0);
            let y = TOP + HEIGHT + 22.0;
            writeln!(f, r#"<text x="{x:.1}" y="{y}" text-anchor="middle">{} h</text>"#, hour as f32)?;
        }
        Ok(())
    }

    fn draw_legend(&self, f: &mut fmt::Formatter<'_>) -> Result<BTreeMap<&'a str, &'static str>, fmt::Error> {
        let mut colours = BTreeMap::from_iter(self.0.jobs.iter().map(|job| (job.application.as_str(), "")));
        let mut x = LEFT;
        for ((name, colour), next) in colours.iter_mut().zip(COLOURS.iter().cycle()) {
            *colour = next;
            writeln!(f, r#"<rect x="{x}" y="37" width="12" height="12" fill="{colour}"/>"#)?;
            writeln!(f, r#"<text x="{}" y="48">{}</text>"#, x + 17.0, escaped(name))?;
            x += 40.0 + 7.5 * name.chars().count() as f64;
        }
        Ok(colours)
    }

    fn draw_jobs(&self, f: &mut fmt::Formatter<'_>, colours: &BTreeMap<&str, &str>) -> fmt::Result {
        let mut paths = vec![String::new(); self.0.jobs.len()];
        for (allocation, next) in self.0.history.iter().zip(&self.0.history[1..]) {
            let left = self.x(allocation.time);
            let right = self.x(next.time);
            let mut below = 0;
            for &(job, gpus) in &allocation.gpus {
                let bottom = self.y(below);
                let top = self.y(below + gpus);
                paths[job] += &format!("M{left:.2} {bottom:.1}V{top:.1}H{right:.2}V{bottom:.1}Z");
                below += gpus;
            }
        }
        // Shades tell neighbours of one application apart.
        let mut shades = BTreeMap::new();
        for (job, path) in self.0.jobs.iter().zip(paths) {
            let shade =
                shades.entry(&job.application).or_insert([1.0, 0.55, 0.85, 0.7].iter().cycle()).next().unwrap_or(&1.0);
            let colour = colours[job.application.as_str()];
            let name = escaped(&job.name);
            let title = format!("<title>{name}: {:.0} s</title>", job.completion_s);
            writeln!(f, r#"<path fill="{colour}" fill-opacity="{shade}" d="{path}">{title}</path>"#)?;
        }
        Ok(())
    }

    fn gpus(&self) -> u32 {
        self.0.nodes as u32 * self.0.gpus_per_node
    }

    fn end(&self) -> f64 {
        self.0.history.last().map_or(0.0, |allocation| allocation.time).max(1.0)
    }

    fn x(&self, time: f64) -> f64 {
        LEFT + WIDTH * time / self.end()
    }

    fn y(&self, gpus: u32) -> f64 {
        TOP + HEIGHT * (1.0 - f64::from(gpus) / f64::from(self.gpus()))
    }
}

/// XML has no way to write most control characters.
fn escaped(text: &str) -> String {
    text.replace(char::is_control, " ").replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}
