# What the words of a series description or a file name mean. Each pattern is a regular expression for whole words.
# A name is first put in lower case, with a space for each separator and each change of case: T1_postGd is "t1 post gd".

# The first sequence with a matching word decides. So a T1 FLAIR is a T1, a T2 FLAIR a FLAIR, and a T1 map no T1.
sequences:
  - localizer: ['locali[sz]er\w*', 'scout', 'survey', 'aahead\w*', 'loc', '(3|three|tri) ?(pl|planes?)']
  - mask: ['masks?', 'brainmask', '(d|prob|a)?seg', 'segm', 'segmentations?', 'gtv']
  - screenshot: ['screen ?(shot|save|capture)']
  - diffusion: ['[de]?dwi', 'dw', 'dti', '[de]?adc', 'diff', 'diffusion', 'trace\w?']
  - another sequence: ['t[12]w? ?(map\w*|rho)', '(?<!^)sub(?! \d)', 'subtract\w*', 'mip', 'r?cb[vf]', 'perfusion']
  - another sequence: ['another sequence', 'part (phase|imag)', '(?<=\d )(ph|real|imaginary)$']
  - Siemens mosaic: ['siemens mosaic']
  - series with repeated positions: ['series with repeated positions']
  - another modality: ['another modality']
  - file with no image: ['no image']
  - T2: ['t\d t2w?$']  # The first is a time point.
  - T1: ['(\d+ )?([23]d|[sec]|uni)?(ax|sag|cor)?t1(?!\d)[a-z]*', '(3d)?mp2?rage', 'mp rage', '[if]?r?spgr', 'bravo']
  - FLAIR: ['([23]d)?(t2)?flair', 'fla', 'flr', 't2f', 'tirm', 'dark ?fluid']
  - T2: ['([23]d|[se])?(ax|sag|cor)?t2(wi?|star|reg|weighted)?']
  - another sequence: ['swi', 'swan', 'tof', 'mra', 'bold', '(rs)?f ?mri', 'asl', 'pdw']
  - CT: ['ct']

# For a T1, the first that matches says whether it was taken with a contrast agent.
contrast:
  - UNKNOWN: ['(w|with) (and )?(wo|without)', 'pre (and )?post']
  - DENIED:
      - '\w*(pre|non?|without|wo|ohne|sans|sin|senza|un) ?(contrast\w*|enhanced|gd|gad\w*|km|ce|c|mdc|inj\w*)'
      - 'ce (none|no|false|nativ\w*|plain|pre)'
      - 't1n'
  - STATED: ['t1w? ?(c|ce|gd|gad)', 'ct1', '\w*contrast\w*', 'gd', 'gad\w*', 'ce', 'km', 'wks', 'mdc', 'enhanced']
  - DENIED: ['(t1w?)?pre(reg)?(?! ?op)', 'nativ\w*', 'without', 'wo', 'plain']
  - AFTER: ['(t1w?)?post(reg|c|gd|gad)?(?! ?(op|fossa|surg|treat|rt))']

elsewhere: ['neck', '([ctl]|cervical|thoracic|lumbar)? ?spine', 'cervical', 'chest', 'abdomen', 'pelvis', 'knee', 'breast']

# Words that describe a sequence, and so do not tell one study's files from another's. Ahead of the word that names
# the sequence only the first line counts, since there a short word is more likely a patient.
technique:
  - 'ax|axial|tra|cor|coronal|sag|sagittal|[23]d|mr|mri|((pre|post|non).?)?(contrast|gd|gad|km)|ce|ep2d|fse|tse'
  - 'iso|mpr|ns|fs|fatsat|spair|ir|se|gre|tfe|ffe|epi|space|cube|vista|vibe|blade|propeller|dark|fluid|weighted'
  - 'bias|reg|map|eddy|fa|[cw]|with|without|wo|pre|post|nativ|ohne'

# Words that tell one patient's visits apart. Those of the second line may number patients instead.
visits:
  - 'baseline|bl|pre|preop|post|postop|(ses|visit|tp|week|month|day|fu|followup|v)\d*'
  - '(scan|time|t)\d*'

# Folders that name no patient, but a kind of file or a layout.
collections:
  - 'ax(ial)?|cor(onal)?|sag(ittal)?|anat|images?(tr|ts)?|scans?|data|raw|dicoms?|nifti|jpe?g|png|aug\w*'
  - 'stud(y|ies)|patients|subjects|cases|cohort|dataset|volumes|mri|derivatives|bids|brats|nnunet|(batch|part|fold)[\W_]?\d*'
